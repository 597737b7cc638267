"""The launcher: a long-lived process on each node that starts tasks and carries their streams.

It is a library and a program, not a module: job-exec and rexec each run one. There is no shell
process for a job, and nothing in here imports asyncio or ZeroMQ.
"""
