"""Flux's data formats, most of them defined by an RFC. Nothing here talks to an instance.

Each file is one format. Read ``idset.py`` first, which many of the others use.
"""
