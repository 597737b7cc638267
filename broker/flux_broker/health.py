"""What rank 0 tells ``flux overlay``: the tree, and each rank's standing in it."""

import asyncio
from typing import Any

from flux._module import Module, Request, request
from flux_broker.membership import Change, Membership
from flux_broker.topology import Topology


class Health:
    def __init__(self, module: Module, topology: Topology, membership: Membership) -> None:
        self._module = module
        self._topology = topology
        self._began = module.now()
        #: ``up``, ``detached`` or ``lost``, and since when. A rank that never joined is absent.
        self._standing: dict[int, tuple[str, float]] = {}
        self._version = 0
        self._changed = asyncio.Event()
        membership.listeners.append(self._note)

    def _note(self, change: Change) -> None:
        now = self._module.now()
        for standing in ("lost", "detached", "up"):
            self._standing.update(dict.fromkeys(change[standing], (standing, now)))
        self._version += 1
        self._changed.set()

    @request("overlay.health")
    async def _report(self, request: Request) -> dict[str, Any]:
        """Waits while the ``version`` is the one that the caller has ``seen``."""
        while request.get("seen", int, -1) == self._version:
            self._changed.clear()
            await self._changed.wait()
        return {
            "version": self._version,
            "now": self._module.now(),
            "began": self._began,
            "parents": self._topology.parents,
            "standing": dict(self._standing),
        }
