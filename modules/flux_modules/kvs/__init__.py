"""The key-value store, which keeps users' keys and the records of jobs in one SQLite file.

It runs on rank 0 alone, so every rank sees every commit at once. Read ``module.py`` first.
Of its three parts, ``jobs`` builds on ``keys``, and both build on ``storage``.
"""
