"""Nodes, grouped by how much room they have.

Matching looks at groups and at bit sets of ranks, never at each node, so it costs much the same
for sixteen thousand nodes as for four.
"""

from flux_common.formats.jobspec.spec import Demand

#: Counts of cores, GPUs and bytes of memory, and whether that is the whole node.
Room = tuple[int, int, int, bool]
#: The bit set of the ranks that have each room. No rank is in two, and no set is empty.
Rooms = dict[Room, int]

NO_ROOM: Room = (0, 0, 0, False)


def slots_in(room: Room, demand: Demand) -> int:
    cores, gpus, memory, whole = room
    if demand.exclusive and not whole:
        return 0
    slots = cores // demand.cores
    if demand.gpus:
        slots = min(slots, gpus // demand.gpus)
    if demand.memory:
        slots = min(slots, memory // demand.memory)
    return slots


def units_in(room: Room, demand: Demand) -> int:
    """What a node gives towards ``units_of``: itself if all its slots fit, or else slots."""
    slots = slots_in(room, demand)
    return int(slots >= demand.slots) if demand.nodes else slots


def units_of(demand: Demand) -> int:
    return demand.nodes or demand.slots


def total_units(rooms: Rooms, ranks: int, demand: Demand) -> int:
    return sum(
        units * (members & ranks).bit_count()
        for room, members in rooms.items()
        if (units := units_in(room, demand))
    )


def less(room: Room, slots: int, demand: Demand) -> Room:
    """What is left of a room after some slots of a demand, or as many as it has."""
    if demand.exclusive:
        return NO_ROOM
    return (
        max(room[0] - slots * demand.cores, 0),
        max(room[1] - slots * demand.gpus, 0),
        max(room[2] - slots * demand.memory, 0),
        False,
    )


def add(rooms: Rooms, room: Room, ranks: int) -> None:
    if ranks:
        rooms[room] = rooms.get(room, 0) | ranks


def move(rooms: Rooms, ranks: int, old: Room, new: Room) -> None:
    if rest := rooms[old] ^ ranks:
        rooms[old] = rest
    else:
        del rooms[old]
    rooms[new] = rooms.get(new, 0) | ranks


def lowest_ranks(ranks: int, count: int) -> list[int]:
    """The ``count`` lowest members of a bit set that is not empty, or all of them."""
    if count == 1:
        return [(ranks & -ranks).bit_length() - 1]
    found: list[int] = []
    if count <= 16:
        while ranks and len(found) < count:
            lowest = ranks & -ranks
            found.append(lowest.bit_length() - 1)
            ranks ^= lowest
        return found
    digits = f"{ranks:b}"
    at = len(digits)
    while len(found) < count and (at := digits.rfind("1", 0, at)) >= 0:
        found.append(len(digits) - 1 - at)
    return found
