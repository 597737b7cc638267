"""The tables of ``flux resource`` and ``flux queue``.

Each ``_view`` file has the formats and rows of one table. Read ``scheduler_view.py`` first.
"""
