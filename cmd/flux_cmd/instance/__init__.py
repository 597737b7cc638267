"""The work behind the commands that use an instance's brokers without a job.

The files stand alone: ``broker_tree`` is for flux overlay, ``remote`` and ``stdin`` for flux exec,
``tunnel`` for flux proxy, and ``archive`` for flux archive.
"""
