"""Rank 0's judgement of which ranks are part of the instance.

A rank is *up* while there is a path to it. When a broker above it is lost it is *detached*, and
has a while to attach to a surviving ancestor. Otherwise it is *lost*, for good: if that same
process turns up again it is told to exit, because its jobs have been failed.

Listeners get ``{"up": {rank: node}, "detached": [rank], "lost": [rank]}``, to be applied in the
order lost, detached, up. A rank is reported up again whenever its path has changed.
"""

import asyncio
from collections.abc import Callable
from typing import Any

#: What a broker says of itself: its ``host``, its process's ``life``, and what it offers to jobs.
Node = dict[str, Any]
Change = dict[str, Any]


class Membership:
    def __init__(
        self, loop: asyncio.AbstractEventLoop, grace: float, evict: Callable[[int], None]
    ) -> None:
        self.up: dict[int, Node] = {}
        self.listeners: list[Callable[[Change], None]] = []
        self._loop = loop
        self._grace = grace
        self._evict = evict
        self._detached: dict[int, tuple[Node, asyncio.TimerHandle]] = {}
        self._lost_lives: dict[int, int] = {}

    def snapshot(self) -> Change:
        return {
            "up": dict(self.up),
            "detached": list(self._detached),
            "lost": list(self._lost_lives),
        }

    def joined(self, nodes: dict[int, Node]) -> None:
        up, restarted = {}, []
        for rank, node in nodes.items():
            if self._lost_lives.get(rank) == node["life"]:
                self._evict(rank)
                continue
            known = self._take(rank)
            if known and known["life"] != node["life"]:
                restarted.append(rank)
            self._lost_lives.pop(rank, None)
            self.up[rank] = up[rank] = node
        self._tell(up, [], restarted)

    def gone(self, lost: list[int], detached: list[int]) -> None:
        lost = [rank for rank in lost if self._lose(rank)]
        detached = [rank for rank in detached if rank in self.up]
        for rank in detached:
            deadline = self._loop.call_later(self._grace, self.gone, [rank], [])
            self._detached[rank] = (self.up.pop(rank), deadline)
        self._tell({}, detached, lost)

    def _lose(self, rank: int) -> bool:
        if node := self._take(rank):
            self._lost_lives[rank] = node["life"]
        return node is not None

    def _take(self, rank: int) -> Node | None:
        if rank in self._detached:
            node, deadline = self._detached.pop(rank)
            deadline.cancel()
            return node
        return self.up.pop(rank, None)

    def _tell(self, up: dict[int, Node], detached: list[int], lost: list[int]) -> None:
        if up or detached or lost:
            for listener in list(self.listeners):
                listener({"up": up, "detached": detached, "lost": lost})
