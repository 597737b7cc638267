"""The ``flux`` command. This package is private: the command line is the interface.

Read ``main.py`` first, which finds the command and runs it. ``commands`` has the commands, and says
how to add one. They parse, call and print, and the other folders do their work, by subject.
"""
