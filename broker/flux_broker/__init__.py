"""The broker: one process for each rank of an instance. Private.

Read ``broker`` first, which has a broker's parts and its life, and then ``router``, which moves
its messages. ``start`` is the way in from ``flux start``, and ``served`` has what
``flux serve`` and ``flux join`` add.
"""
