"""The tables of ``flux resource`` and ``flux queue``."""
