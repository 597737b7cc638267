"""Decides whether and when a submitted job is let in. Read ``ingest.py`` first."""
