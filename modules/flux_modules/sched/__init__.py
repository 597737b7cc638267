"""Decides which jobs get which resources.

Read ``scheduler.py`` first: it tells how a pass works, and where a scheduling policy is added.
"""
