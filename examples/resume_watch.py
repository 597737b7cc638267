"""A KVS watch that goes away, comes back, and has missed nothing.

Usage: flux start python resume_watch.py
"""

import flux
import flux.kvs


def record(step):
    with flux.kvs.KVSTxn(writer) as transaction:
        transaction.put("simulation.step", step)


def follow(version, until):
    """Show each change after a version, and return the version to go on from."""
    with flux.Flux() as reader:
        for change in flux.kvs.watch(reader, "simulation.step", from_version=version):
            print("step", change.value)
            if change.value == until:
                return change.version


writer = flux.Flux()
bookmark = flux.kvs.get_version(writer)
record(1)
record(2)
bookmark = follow(bookmark, until=2)

record(3)  # Nobody is watching now.
record(4)
follow(bookmark, until=4)
