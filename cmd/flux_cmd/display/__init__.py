"""How commands show text, tables and events. Read ``terminal.py`` first: the rest use it."""
