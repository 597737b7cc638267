"""The SQLite file, the thread that uses it, and the disk under it. Read ``storage.py`` first."""
