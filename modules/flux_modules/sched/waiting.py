"""The sets of groups that a pass works on."""

import heapq
from collections.abc import Callable

from flux_modules.sched.free_counts import lowest_ranks
from flux_modules.sched.groups import Group, Key

# A group whose constraint allows no more nodes than this is listed under each of them.
_FEW_NODES = 64


class Line:
    """Groups in the order of a key of theirs. One whose key is None drops out.

    A key may rise unannounced. Add a group again when its key has fallen.
    """

    def __init__(self, key_of: Callable[[Group], Key | None]) -> None:
        #: With the key that each had when it was last looked at.
        self.groups: dict[Group, Key] = {}
        self._key_of = key_of
        self._heap: list[tuple[Key, int, Group]] = []
        self._entries = 0

    def add(self, group: Group) -> None:
        key, known = self._key_of(group), self.groups.get(group)
        if key is not None and (known is None or key < known):
            if len(self._heap) > 2 * len(self.groups) + 64:
                self._heap = sorted((k, -n, g) for n, (g, k) in enumerate(self.groups.items()))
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
            elif (present := self._key_of(group)) == key:
                return group
            elif present is None:
                del self.groups[group]
            else:
                self.groups[group] = present
                heapq.heapreplace(heap, (present, number, group))
        return None

    def first_key(self) -> Key | None:
        group = self.first()
        return self.groups[group] if group else None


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
