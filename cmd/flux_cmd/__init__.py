"""The ``flux`` command. Private: the command line is the interface."""
