"""The launcher: a long-lived process on each node that starts tasks and carries their streams.

It is a program, not a module: job-exec and rexec each run one. No job needs a process besides its
tasks, and nothing here imports asyncio or ZeroMQ. Read ``launcher`` first. The logic reaches Linux
only through ``seam``, so the simulator runs all of it except ``main`` and ``system``.
"""
