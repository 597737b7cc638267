"""The inventory is what the brokers say of their nodes when they join.

``resource.acquire`` is the scheduler's stream. Each item has the ``nodes`` that are new or have
changed, as shares, and the bit set of the ranks that are ``up``.

``resource.status`` gives the same, with what the scheduler has ``allocated``.
"""

from functools import partial
from typing import Any

from flux._jobs.allocation import Share
from flux._module import Module, Peer, Request, request, stream


class Resource(Module):
    async def start(self, args: list[str]) -> None:
        await super().start(args)
        self._nodes: dict[int, Share] = {}
        self._up = 0
        self._subscribers: dict[Request, None] = {}
        Peer(self, "overlay.members", self._on_membership)

    def stats(self) -> dict[str, Any]:
        return {"nodes": len(self._nodes), "up": self._up.bit_count()}

    def _on_membership(self, change: dict[str, Any]) -> None:
        for rank in change["lost"] + change["detached"]:
            self._up &= ~(1 << rank)
        nodes = [
            Share(rank, node["host"], (1 << node["cores"]) - 1, (1 << node["gpus"]) - 1)
            for rank, node in change["up"].items()
        ]
        for node in nodes:
            self._nodes[node.rank] = node
            self._up |= 1 << node.rank
        for subscriber in self._subscribers:
            subscriber.reply({"nodes": nodes, "up": self._up})

    @stream("resource.acquire")
    def _acquire(self, request: Request) -> None:
        self._subscribers[request] = None
        request.on_cancel = partial(self._subscribers.pop, request)
        request.reply({"nodes": list(self._nodes.values()), "up": self._up})

    @request("resource.status")
    async def _status(self, _: Request) -> dict[str, Any]:
        try:
            allocated = await self.rpc("sched.allocated")
        except OSError:
            allocated = []
        return {"nodes": sorted(self._nodes.values()), "up": self._up, "allocated": allocated}
