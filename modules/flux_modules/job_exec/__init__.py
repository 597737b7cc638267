"""job-exec runs the jobs that have been given resources.

On rank 0, ``coordinator`` takes the job manager's orders and keeps a *run* (see ``runs``) for each
attempt at a job. A ``channel`` carries a run's orders to the ``agent`` on each of its nodes, which
hands them to that node's launcher. ``recorder`` tells the job manager what came of them.
Read ``coordinator`` first.
"""
