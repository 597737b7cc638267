"""The work behind the commands that start an instance, or that use its brokers without a job.

The files stand alone: ``starting`` is for flux start, ``broker_tree`` for flux overlay, ``remote``
for flux exec, ``tunnel`` for flux proxy, and ``archive`` for flux archive.
"""
