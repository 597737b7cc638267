"""One round of asking a job's nodes what its tasks are doing."""

from typing import Any

from flux_common.module import Module, Request

_PATIENCE_SECONDS = 5.0


class PendingInspection:
    """A node that does not answer in time is shown with no ``tasks``."""

    def __init__(self, module: Module, hosts: dict[int, str]) -> None:
        self.requests: list[Request] = []
        self._nodes = {rank: {"rank": rank, "host": host} for rank, host in hosts.items()}
        self._awaited = set(hosts)
        self._timer = module.after(_PATIENCE_SECONDS, self._reply)

    def answer(self, rank: int, state: dict[str, Any]) -> None:
        if rank in self._awaited:
            self._awaited.remove(rank)
            self._nodes[rank] |= state
            if not self._awaited:
                self._reply()

    def _reply(self) -> None:
        self._timer.cancel()
        while self.requests:
            self.requests.pop().reply({"nodes": list(self._nodes.values())})
