"""Loads, restarts and unloads built-in modules and users' own. Read ``loader`` first."""
