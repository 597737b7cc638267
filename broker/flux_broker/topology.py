"""The shape of the tree, and what a broker learns about its place in it at bootstrap."""

from dataclasses import dataclass

from flux._errors import invalid


class Topology:
    """A tree over ranks 0 to size - 1, given as the parent of each rank above 0."""

    def __init__(self, parents: list[int]) -> None:
        self._parents = parents
        self._children: dict[int, list[int]] = {}
        for rank, parent in enumerate(parents[1:], 1):
            self._children.setdefault(parent, []).append(rank)

    @classmethod
    def parse(cls, uri: str, size: int) -> "Topology":
        scheme, _, fanout = uri.partition(":")
        if scheme != "kary" or not fanout.isdecimal():
            raise invalid(f"tbon.topo={uri} is not supported: use kary:K")
        return cls([(rank - 1) // (int(fanout) or size) for rank in range(size)])

    @property
    def size(self) -> int:
        return len(self._parents)

    def children(self, rank: int) -> list[int]:
        return self._children.get(rank, [])

    def ancestors(self, rank: int) -> list[int]:
        """From the parent up to rank 0."""
        found = []
        while rank:
            rank = self._parents[rank]
            found.append(rank)
        return found

    def levels_below(self, rank: int) -> list[list[int]]:
        """A rank's children, then its grandchildren, and so on."""
        levels = [[rank]]
        while below := [child for parent in levels[-1] for child in self.children(parent)]:
            levels.append(below)
        return levels[1:]


@dataclass(frozen=True, slots=True)
class Card:
    """How to reach a broker."""

    rank: int
    host: str
    endpoint: str


@dataclass(frozen=True, slots=True)
class Place:
    rank: int
    topology: Topology
    #: From the parent up to rank 0: a broker that loses its parent tries the next.
    ancestors: list[Card]
    #: Every rank's host name. Only rank 0 needs them at bootstrap; it tells the others.
    hosts: list[str]
