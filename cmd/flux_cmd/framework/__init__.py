"""What turns a command line into the call of a command's function. Read ``cli.py`` first.

``dispatch`` finds the command, ``syntax`` parses its options, and ``help`` describes them.
"""
