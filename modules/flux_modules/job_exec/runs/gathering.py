"""Answers that rank 0 gathers from all the nodes of a run: for a PMI barrier, or an inspection."""

from collections.abc import Collection
from typing import Any

from flux_common.module import Module, Request
from flux_common.protocol.channel import Broadcast
from flux_common.protocol.launcher import MAX_PMI_EXCHANGE, ORDERS, LeaveBarrier, pmi_size
from flux_common.protocol.wire import dumps
from flux_modules.job_exec.channel import Channel, RemoteLaunch

# When the nodes' copies of the values would together be larger, one copy goes to all as an event.
_MAX_COPIED = 4 << 20

_INSPECTION_SECONDS = 5.0


class Barrier:
    """One PMI barrier, with the values that the tasks have put before it."""

    def __init__(self) -> None:
        self.arrived: list[RemoteLaunch] = []
        self._values: dict[str, str] = {}
        self._size = 0

    def enter(self, launch: RemoteLaunch, values: dict[str, str]) -> bool:
        """A node has arrived. Returns False if the values are then over their limit."""
        self._size += pmi_size(values)
        if self._size > MAX_PMI_EXCHANGE:
            return False
        self.arrived.append(launch)
        self._values |= values
        return True

    def release(self, module: Module, channels: Collection[Channel], serial: int) -> None:
        order = LeaveBarrier(serial, self._values)
        if self._size * len(channels) > _MAX_COPIED:
            sessions = [channel.session for channel in channels]
            module.publish("job-exec.broadcast", Broadcast(sessions, dumps([ORDERS.pack(order)])))
        else:
            for channel in channels:
                channel.order(order)


class PendingInspection:
    """What each node's tasks are doing. A node that does not answer in time has no ``tasks``."""

    def __init__(self, module: Module, hosts: dict[int, str]) -> None:
        self.requests: list[Request] = []
        self._nodes = {rank: {"rank": rank, "host": host} for rank, host in hosts.items()}
        self._awaited = set(hosts)
        self._timer = module.after(_INSPECTION_SECONDS, self._reply)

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
