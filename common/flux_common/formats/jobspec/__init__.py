"""Checks a jobspec, and splits it into what the scheduler, job-exec and the launcher each need.

Read ``spec.py`` first, which calls the parsers in the other files.
"""
