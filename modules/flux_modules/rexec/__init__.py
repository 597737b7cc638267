"""Runs commands on a rank for ``flux exec``, outside any job. It is all in ``module``."""
