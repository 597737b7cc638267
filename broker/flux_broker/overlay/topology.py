"""The shape of the tree, and what a broker learns about its position in it at bootstrap."""

from typing import NamedTuple

from flux_common.errors import invalid

_MAX_FANOUT = 1024


def _routers_needed(size: int) -> int:
    return 0 if size - 1 <= _MAX_FANOUT else -(-(size - 1) // (_MAX_FANOUT + 1))


class Topology:
    """A tree over ranks 0 to size - 1, given as the parent of each rank above 0."""

    def __init__(self, parents: list[int]) -> None:
        self.parents = parents
        self._children: dict[int, list[int]] = {}
        for rank, parent in enumerate(parents[1:], 1):
            self._children.setdefault(parent, []).append(rank)

    @classmethod
    def parse(cls, uri: str, size: int) -> "Topology":
        scheme, _, argument = uri.partition(":")
        ranks = range(1, size)
        if scheme == "kary" and argument.isdecimal():
            return cls([0, *((rank - 1) // (int(argument) or size) for rank in ranks)])
        if uri == "binomial":
            return cls([0, *(rank & (rank - 1) for rank in ranks)])
        if scheme == "mincrit" and (argument.isdecimal() or not argument):
            routers = int(argument) if argument else _routers_needed(size)
            leaves = ((rank - 1) % routers + 1 if rank > routers > 0 else 0 for rank in ranks)
            return cls([0, *leaves])
        if uri == "custom":  # The [bootstrap] table may go on to name other parents.
            return cls([0] * size)
        raise invalid(f"tbon.topo={uri}: use kary:K, mincrit[:K], binomial or custom")

    @property
    def size(self) -> int:
        return len(self.parents)

    def children(self, rank: int) -> list[int]:
        return self._children.get(rank, [])

    def ancestors(self, rank: int) -> list[int]:
        """From the parent up to rank 0."""
        found = []
        while rank:
            rank = self.parents[rank]
            found.append(rank)
        return found

    def levels_below(self, rank: int) -> list[list[int]]:
        """A rank's children, then its grandchildren, and so on."""
        levels = [[rank]]
        while below := [child for parent in levels[-1] for child in self.children(parent)]:
            levels.append(below)
        return levels[1:]

    def descendants(self, rank: int) -> list[int]:
        return [below for level in self.levels_below(rank) for below in level]


class BrokerAddress(NamedTuple):
    """How to reach a broker."""

    rank: int
    endpoint: str
    #: Its public CURVE key, or nothing when the endpoint needs none.
    key: str = ""


class TreePosition(NamedTuple):
    rank: int
    topology: Topology
    #: From the parent up to rank 0: a broker that loses its parent tries the next.
    ancestors: list[BrokerAddress]
    #: Every rank's host name. Only rank 0 needs them at bootstrap; it tells the others.
    hosts: list[str]
    #: The rank at the root of ``topology``. A group that joins a served instance has its own tree.
    first_rank: int = 0

    @property
    def place(self) -> int:
        """This broker's number in ``topology``."""
        return self.rank - self.first_rank
