"""Builds jobspecs from the options of ``flux submit``, ``run``, ``batch`` and ``alloc``.

The options are the fields of classes, so Python code can give them as keyword arguments.
Nothing here reads a command line or prints: bad values raise ``ValueError``, and warnings go to a
callback. Read ``options.py`` first. It declares the options, and says how to add one.
"""
