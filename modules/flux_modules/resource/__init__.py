"""Knows the nodes, and which of them are online or drained.

Read ``module.py`` first. The nodes of ``flux start`` are kept by ``fixed.py``, and those of a
served instance by ``joined.py``. What the two have in common is in ``nodes.py``.
"""
