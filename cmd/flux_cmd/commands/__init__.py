"""The commands of ``flux``. ``setattr.py`` is a short one to read first.

To add a command, add a file with its name here. It is imported only when the command is used. Its
function ``main`` is the command, whose docstring is the help and ends with an example. The list in
``framework/help.py`` gives it a section of ``flux --help``.

A group of subcommands has a dictionary ``COMMANDS`` in place of ``main``, from each name to its
function. A large group is a folder, and there a value is ``".file:function"``, so that only that
file is imported. To add a subcommand, write its function and list it in ``COMMANDS``.

To add an option, give the function a parameter ``Annotated[TYPE, Option(...)]`` with a default.
Options that several commands share go in an ``Options`` class. See ``framework/syntax.py``.
"""
