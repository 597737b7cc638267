"""Knows the nodes, and which of them are online or drained. Read ``module.py`` first."""
