"""Runs the jobs that have been given resources."""
