"""How much is free on a node, and how much of a demand fits in that.

Nodes with equal counts form one bit set. Matching looks at those sets and never at each node, so it
costs much the same for sixteen thousand nodes as for four. A node's bit is its *seat*.

A demand is counted in *units*: nodes if it asks for a number of nodes, and otherwise slots.
"""

from typing import NamedTuple, TypeVar

from flux_common.formats.jobspec.spec import Demand


class FreeCounts(NamedTuple):
    cores: int
    gpus: int
    #: In bytes.
    memory: int
    #: Whether no job has any of the node.
    idle: bool


#: The bit set of the seats that have each count. No seat is in two sets, and no set is empty.
NodeSets = dict[FreeCounts, int]

_Kind = TypeVar("_Kind")
_NOTHING_FREE = FreeCounts(0, 0, 0, idle=False)


def slots_in(free: FreeCounts, demand: Demand) -> int:
    if demand.exclusive and not free.idle:
        return 0
    slots = free.cores // demand.cores
    if demand.gpus:
        slots = min(slots, free.gpus // demand.gpus)
    if demand.memory:
        slots = min(slots, free.memory // demand.memory)
    return slots


def units_in(free: FreeCounts, demand: Demand) -> int:
    """How many of the demand's units one node can give."""
    slots = slots_in(free, demand)
    return int(slots >= demand.slots) if demand.nodes else slots


def units_of(demand: Demand) -> int:
    return demand.nodes or demand.slots


def total_units(nodes: NodeSets, seats: int, demand: Demand) -> int:
    return sum(
        units * (members & seats).bit_count()
        for free, members in nodes.items()
        if (units := units_in(free, demand))
    )


def less(free: FreeCounts, slots: int, demand: Demand) -> FreeCounts:
    """What is left after some slots of a demand have been taken. No count goes below zero."""
    if demand.exclusive:
        return _NOTHING_FREE
    return FreeCounts(
        max(free.cores - slots * demand.cores, 0),
        max(free.gpus - slots * demand.gpus, 0),
        max(free.memory - slots * demand.memory, 0),
        idle=False,
    )


def add(sets: dict[_Kind, int], kind: _Kind, seats: int) -> None:
    if seats:
        sets[kind] = sets.get(kind, 0) | seats


def remove(sets: dict[_Kind, int], kind: _Kind, seats: int) -> None:
    if rest := sets.pop(kind) & ~seats:
        sets[kind] = rest


def move(nodes: NodeSets, seats: int, old: FreeCounts, new: FreeCounts) -> None:
    if rest := nodes[old] ^ seats:
        nodes[old] = rest
    else:
        del nodes[old]
    nodes[new] = nodes.get(new, 0) | seats


def lowest_seats(seats: int, count: int) -> list[int]:
    """The ``count`` lowest members of a bit set that is not empty, or all of them."""
    if count == 1:
        return [(seats & -seats).bit_length() - 1]
    found: list[int] = []
    if count <= 16:
        while seats and len(found) < count:
            lowest = seats & -seats
            found.append(lowest.bit_length() - 1)
            seats ^= lowest
        return found
    digits = f"{seats:b}"
    at = len(digits)
    while len(found) < count and (at := digits.rfind("1", 0, at)) >= 0:
        found.append(len(digits) - 1 - at)
    return found
