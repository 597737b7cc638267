"""The commands of ``flux``. ``setattr.py`` is a short one to read first.

To add a command, add a file with its name here. It is imported only when the command is used. Its
function ``main`` is the command, whose docstring is the help and ends with an example. The list in
``framework/help.py`` gives it a section of ``flux --help``.

A file without ``main`` is a group, and each of its public functions is a subcommand: ``list_`` is
``list``, and ``set_property`` is ``set-property``. A large group is a folder, whose dictionary
``COMMANDS`` leads from each name to ``".file:function"``, so that only that file is imported.

To add an option, give the function a parameter whose default is ``option(...)``. Options that
several commands share go in an ``Options`` class. See ``flux_common/options.py``.
"""
