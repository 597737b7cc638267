"""One PMI barrier across a job's nodes, which gathers what their tasks have put."""

from collections.abc import Collection

from flux_common.module import Module
from flux_common.protocol.channel import Broadcast
from flux_common.protocol.launcher import (
    MAX_PMI_EXCHANGE,
    ORDERS,
    LeaveBarrier,
    pmi_size,
)
from flux_common.protocol.wire import dumps
from flux_modules.job_exec.channel import Channel

# Past this, in all the nodes' copies together, the values go down each link only once.
_MAX_COPIED = 4 << 20


class Barrier:
    def __init__(self) -> None:
        self.arrivals = 0
        self._values: dict[str, str] = {}
        self._size = 0

    def enter(self, values: dict[str, str]) -> bool:
        """False if that makes too much."""
        self._size += pmi_size(values)
        if self._size > MAX_PMI_EXCHANGE:
            return False
        self.arrivals += 1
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
