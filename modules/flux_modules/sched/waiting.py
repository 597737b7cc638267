"""Pending jobs, in groups that ask for the same, and the sets of groups that a pass works on.

Removal is lazy throughout: an entry that no longer holds is dropped when it comes to the top of
its heap. So a cancel takes constant time.
"""

import heapq
from dataclasses import dataclass, field

from flux._jobs.spec import Demand
from flux_modules.sched.rooms import lowest_ranks

#: A job's place in line, lowest first: by priority, then by age.
Key = int

_ID_BITS = 64
_ID_MASK = (1 << _ID_BITS) - 1
# A group whose constraint allows no more nodes than this is listed under each of them.
_FEW_NODES = 64


def key_of(jobid: int, priority: int) -> Key:
    return -priority << _ID_BITS | jobid


def job_of(key: Key) -> int:
    return key & _ID_MASK


@dataclass(slots=True, eq=False)
class Group:
    demand: Demand
    #: The ranks that its queue and constraint allow.
    ranks: int = 0
    #: It would not fit even if every running job ended, so it holds up no other.
    stranded: bool = False
    keys: dict[Key, None] = field(default_factory=dict)
    _heap: list[Key] = field(default_factory=list)

    def add(self, key: Key) -> None:
        if len(self._heap) > 2 * len(self.keys) + 64:
            self._heap = sorted(self.keys)
        self.keys[key] = None
        heapq.heappush(self._heap, key)

    def first(self) -> Key:
        heap = self._heap
        while heap[0] not in self.keys:
            heapq.heappop(heap)
        return heap[0]


class Line:
    """Groups in the order of their first jobs. Add a group again when it gains a new first job."""

    def __init__(self) -> None:
        #: With a key that is not after the group's first.
        self.groups: dict[Group, Key] = {}
        self._heap: list[tuple[Key, int, Group]] = []
        self._entries = 0

    def add(self, group: Group) -> None:
        key, known = group.first(), self.groups.get(group)
        if known is None or key < known:
            if len(self._heap) > 2 * len(self.groups) + 64:
                self._heap = sorted(e for e in self._heap if self.groups.get(e[2]) == e[0])
                self._heap = list({entry[2]: entry for entry in self._heap}.values())
            self.groups[group] = key
            self._entries += 1
            heapq.heappush(self._heap, (key, self._entries, group))

    def discard(self, group: Group) -> None:
        self.groups.pop(group, None)

    def first(self) -> Group | None:
        heap = self._heap
        while heap:
            key, number, group = heap[0]
            if self.groups.get(group) != key:
                heapq.heappop(heap)
            elif (first := group.first()) != key:
                self.groups[group] = first
                heapq.heapreplace(heap, (first, number, group))
            else:
                return group
        return None


class Watch:
    """Groups that need no look until something changes on a node that they could use."""

    def __init__(self) -> None:
        self._wide: dict[Group, None] = {}
        self._narrow: dict[Group, list[int]] = {}
        self._by_rank: dict[int, dict[Group, None]] = {}
        self._watched = 0

    def __bool__(self) -> bool:
        return bool(self._wide or self._narrow)

    def add(self, group: Group) -> None:
        count = group.ranks.bit_count()
        if not (group.demand.constraint and 0 < count <= _FEW_NODES):
            self._wide[group] = None
        elif group not in self._narrow:
            self._narrow[group] = ranks = lowest_ranks(group.ranks, count)
            self._watched |= group.ranks
            for rank in ranks:
                self._by_rank.setdefault(rank, {})[group] = None

    def discard(self, group: Group) -> None:
        self._wide.pop(group, None)
        for rank in self._narrow.pop(group, ()):
            del self._by_rank[rank][group]
            if not self._by_rank[rank]:
                del self._by_rank[rank]
                self._watched ^= 1 << rank

    def take(self, changed: int) -> list[Group]:
        """Remove and return the groups that could use any of these ranks."""
        groups = [group for group in self._wide if group.ranks & changed]
        if watched := changed & self._watched:
            ranks = lowest_ranks(watched, watched.bit_count())
            groups += {group: None for rank in ranks for group in self._by_rank[rank]}
        for group in groups:
            self.discard(group)
        return groups
