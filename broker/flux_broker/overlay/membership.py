"""Rank 0's judgement of which ranks are part of the instance.

A rank is *up* while there is a path to it. When a broker above it is lost it is *detached*, and
has a while to attach to a surviving ancestor. Otherwise it is *lost*, for good: if that same
process turns up again it is told to exit, because its jobs have been failed.

Listeners get ``{"up": {rank: node}, "detached": [rank], "lost": [rank], "why": {rank: sentence}}``,
to be applied in the order lost, detached, up. A rank is reported up again whenever its path has
changed. ``why`` has the reason for each loss. A snapshot also has the nodes that are ``down``.
"""

from collections.abc import Callable
from typing import Any

from flux_broker.overlay.link import Link

#: What a broker says of itself: its ``host``, its process's ``life``, when that ``started``, and
#: what it offers to jobs. On the way up it gains the ``parent`` that it is attached to, and the
#: ``path`` (see ``routes``).
Node = dict[str, Any]
Change = dict[str, Any]


def _recency(node: Node) -> tuple[float, int]:
    return node["started"], -node["path"]


class Routes:
    def __init__(self, level: int) -> None:
        self.links: dict[int, Link] = {}
        self.nodes: dict[int, Node] = {}
        self._level_bit = 1 << level

    def add(self, link: Link, nodes: dict[int, Node]) -> dict[int, Node]:
        """Route these ranks by ``link``. Returns those for which that is not stale news."""
        news = {}
        for rank, node in nodes.items():
            node["path"] |= self._level_bit
            if self.links.get(rank, link) is link or _recency(node) >= _recency(self.nodes[rank]):
                self.links[rank] = link
                self.nodes[rank] = news[rank] = node
        return news

    def remove(self, link: Link, ranks: list[int]) -> list[int]:
        """Forget those of the ranks that ``link`` leads to. The others have moved elsewhere."""
        removed = [rank for rank in ranks if self.links.get(rank) is link]
        for rank in removed:
            del self.links[rank], self.nodes[rank]
        return removed


class Membership:
    def __init__(self, grace_ticks: int, evict: Callable[[int], None]) -> None:
        self.up: dict[int, Node] = {}
        self.listeners: list[Callable[[Change], None]] = []
        self._grace_ticks = grace_ticks
        self._evict = evict
        self._ticks = 0
        #: Each with the tick at which it is given up.
        self._detached: dict[int, tuple[Node, int]] = {}
        self._lost: dict[int, Node] = {}
        self._why: dict[int, str] = {}

    def snapshot(self) -> Change:
        return {
            "up": dict(self.up),
            "detached": list(self._detached),
            "lost": list(self._lost),
            "down": self._lost | {rank: node for rank, (node, _) in self._detached.items()},
            "why": dict(self._why),
        }

    def joined(self, nodes: dict[int, Node]) -> None:
        up, restarted = {}, {}
        for rank, node in nodes.items():
            if rank in self._lost and self._lost[rank]["life"] == node["life"]:
                self._evict(rank)
                continue
            known = self._take(rank)
            if known and known["life"] != node["life"]:
                restarted[rank] = "it was started again"
            self._lost.pop(rank, None)
            self._why.pop(rank, None)
            self.up[rank] = up[rank] = node
        self._tell(up, [], restarted)

    def gone(self, lost: dict[int, str], detached: list[int]) -> None:
        lost = {rank: why for rank, why in lost.items() if self._lose(rank)}
        self._why |= lost
        detached = [rank for rank in detached if rank in self.up]
        for rank in detached:
            self._detached[rank] = (self.up.pop(rank), self._ticks + self._grace_ticks)
        self._tell({}, detached, lost)

    def tick(self) -> None:
        self._ticks += 1
        overdue = [rank for rank, (_, last) in self._detached.items() if last < self._ticks]
        self.gone(dict.fromkeys(overdue, "it was not heard of after its parent was lost"), [])

    def _lose(self, rank: int) -> bool:
        if node := self._take(rank):
            self._lost[rank] = node
        return node is not None

    def _take(self, rank: int) -> Node | None:
        if rank in self._detached:
            return self._detached.pop(rank)[0]
        return self.up.pop(rank, None)

    def _tell(self, up: dict[int, Node], detached: list[int], lost: dict[int, str]) -> None:
        if up or detached or lost:
            for listener in list(self.listeners):
                listener({"up": up, "detached": detached, "lost": list(lost), "why": lost})
