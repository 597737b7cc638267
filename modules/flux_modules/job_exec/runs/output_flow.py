"""A run's output at rank 0: into the KVS up to its limit, or on to the node that has the file.

Either way, the node that it came from gets credit for more only once it is stored.
"""

from collections.abc import Mapping
from functools import partial

from flux_common.protocol.launcher import CREDIT_STEP, Credit, Mute, Write
from flux_modules.job_exec.channel import RemoteLaunch
from flux_modules.job_exec.recorder import UnsentReport
from flux_modules.job_exec.runs import logs


class OutputFlow:
    """``launches`` are the run's launches that have not finished, by broker rank."""

    def __init__(
        self, serial: int, launches: Mapping[int, RemoteLaunch], leader: int, limit: int
    ) -> None:
        self._serial = serial
        self._launches = launches
        self._leader = leader
        self._limit = limit
        self._sizes: dict[str, int] = {}
        self._owed: dict[int, int] = {}

    def store(self, record: UnsentReport, rank: int, lines: bytes, stream: str, size: int) -> None:
        record.on_stored.append(partial(self.credit, rank, len(lines)))
        before, limit = self._sizes.get(stream, 0), self._limit
        self._sizes[stream] = before + size
        if before + size <= limit:
            record.output.append(lines)
        elif before <= limit:
            record.output.append(logs.truncated(lines, limit - before, limit))
            for launch in self._launches.values():
                launch.channel.order(Mute(self._serial, stream))

    def relay(self, rank: int, stream: str, data: bytes) -> None:
        if leader := self._launches.get(self._leader):
            leader.channel.order(Write(self._serial, rank, stream, data))
        else:
            self.credit(rank, len(data))

    def credit(self, rank: int, size: int) -> None:
        if launch := self._launches.get(rank):
            owed = self._owed.pop(rank, 0) + size
            if owed >= CREDIT_STEP:
                launch.channel.order(Credit(self._serial, owed))
            else:
                self._owed[rank] = owed
