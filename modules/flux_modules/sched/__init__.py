"""Decides which jobs get which resources."""
