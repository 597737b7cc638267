"""An instance's configuration.

Read ``loading.py`` first, which turns files into a table. The other files each check a part of it.
"""
