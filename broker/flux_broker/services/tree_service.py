"""What ``flux overlay`` asks for, besides the ``overlay.members`` stream."""

from collections.abc import Callable
from typing import Any

from flux_broker.overlay.membership import Change
from flux_broker.overlay.overlay import Overlay
from flux_broker.overlay.topology import Topology
from flux_common.module import Request, request


class TreeService:
    def __init__(self, topology: Topology, overlay: Overlay, now: Callable[[], float]) -> None:
        self._topology = topology
        self._overlay = overlay
        self._now = now
        self._began = now()
        self._changed: dict[int, float] = {}
        overlay.membership.listeners.append(self._note)

    def _note(self, change: Change) -> None:
        ranks = [*change["lost"], *change["detached"], *change["up"]]
        self._changed |= dict.fromkeys(ranks, self._now())

    @request("overlay.tree")
    def _describe(self, _: Request) -> dict[str, Any]:
        """On rank 0: the members, the parents as planned, and when each rank came or went."""
        return self._overlay.membership.snapshot() | {
            "parents": self._topology.parents,
            "began": self._began,
            "changed": dict(self._changed),
            "now": self._now(),
        }

    @request("overlay.disconnect")
    def _disconnect(self, request: Request) -> None:
        self._overlay.disconnect(request.get("rank", int))
