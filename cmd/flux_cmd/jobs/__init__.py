"""The work behind the commands that list, follow and control jobs that have been submitted.

Read ``job_table.py`` first for listings, and ``attachment.py`` for following one job.
"""
