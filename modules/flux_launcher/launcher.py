"""Hands each order of ``flux_common.protocol.launcher`` to its launch, and sends the reports."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from flux_common.errors import describe
from flux_common.host.reading import MAX_SETTINGS
from flux_common.protocol import launcher as protocol
from flux_common.protocol.wire import frame, loads
from flux_launcher.environment import BaseEnvironment
from flux_launcher.guard import fault_note
from flux_launcher.launch.deferred import DeferredWork
from flux_launcher.launch.local_launch import LocalLaunch
from flux_launcher.launch.task_context import NodeFacts, TaskContext
from flux_launcher.seam import System

# A report holds at most one read of a pipe, which escaping can make three times as long.
_REPORTS_PER_FRAME = 32
# For this long after a ``Finished`` has been sent, these kinds of report wait for the next one.
_PATIENCE_SECONDS = 0.02
_CAN_WAIT = {protocol.Started, protocol.Exited, protocol.Finished}
# A ``Finished`` itself waits this long for that of a launch which has only just begun.
_FINISHED_WAIT_SECONDS = 0.004


class Launcher:
    """``send`` takes a frame of reports to the broker."""

    def __init__(self, system: System, node: NodeFacts, send: Callable[[bytes], None]) -> None:
        #: The launches that have not been reported as finished, by serial, the oldest first.
        self.launches: dict[int, LocalLaunch] = {}
        self._system = system
        self._node = node
        self._deferred = DeferredWork(system.clock)
        self._reporter = _Reporter(send, self.launches, system.limits.idle)
        self._report = self._reporter.waiting.append
        self._environments: dict[int | None, BaseEnvironment | str] = {None: BaseEnvironment({})}

    def obey(self, orders: bytes) -> None:
        for values in loads(orders):
            try:
                order = protocol.ORDERS.unpack(values)
            except KeyError as error:  # An order of an unknown kind ends only its own launch.
                if launch := self.launches.get(values[1]):
                    launch.on_fault(error)
                continue
            if isinstance(order, protocol.Start):
                self._start(order)
            elif isinstance(order, protocol.KeepEnvironment):
                self._environments[order.slot] = order.text
            elif isinstance(order, protocol.ReadHostfile):
                self._system.loop.blocking(partial(self._read_hostfile, order.serial, order.path))
            elif launch := self.launches.get(order.serial):
                launch.loop.call(launch.obey, order)

    def end_turn(self, now: float) -> float | None:
        """Call this before the loop waits. It returns how long the loop may, or None for ever."""
        longest = self._deferred.catch_up(now)
        # Reports wait only briefly, and deferred work can be that much late.
        return (self._reporter.waiting and self._reporter.send_due(now)) or longest

    def note_sigterm(self) -> None:
        """A batch system sends this to every process. We stay, so that tasks have time to save."""
        for launch in self.launches.values():
            launch.note_sigterm()

    def fail_launches_of(self, pids: set[int], note: str) -> None:
        for launch in self.launches.values():
            if any(task.pid in pids for task in launch.tasks):
                launch.fail(note)

    def _start(self, start: protocol.Start) -> None:
        try:
            # It is parsed on first use, so that a fault in it belongs to a launch.
            if isinstance(base := self._environments[start.environment], str):
                base = self._environments[start.environment] = BaseEnvironment(json.loads(base))
            context = TaskContext(self._node, start, base)
            self.launches[start.serial] = LocalLaunch(
                context, self._system, self._report, self._deferred, self.launches
            )
        except Exception as error:
            self._report(protocol.Started(start.serial, []))
            self._report(protocol.Failed(start.serial, fault_note(error), 1))
            self._report(protocol.Finished(start.serial, 1))

    def _read_hostfile(self, serial: int, path: str) -> None:
        report: protocol.Report
        try:
            if len(text := self._system.files.read_text(path, MAX_SETTINGS + 1)) > MAX_SETTINGS:
                raise ValueError(f"it is over the limit of {MAX_SETTINGS >> 20} MiB")
            report = protocol.HostfileRead(serial, text)
        except Exception as error:
            cause = error.strerror if isinstance(error, OSError) else describe(error)
            report = protocol.Failed(serial, f"cannot read the hostfile {path!r}: {cause}", 1)
        self._system.loop.post(partial(self._report, report))


@dataclass(eq=False)
class _Reporter:
    """Sends reports to the broker.

    A message wakes at least two more processes, which costs about as much as starting a task. So
    in a stream of short jobs, reports wait a little to share one. Other reports go at once.
    """

    _send: Callable[[bytes], None]
    _launches: dict[int, LocalLaunch]
    #: Called when all has been sent, and no launch is left.
    _on_idle: Callable[[], None]
    waiting: list[protocol.Report] = field(default_factory=list)
    _patient_until: float = 0.0
    _finish_due: float = 0.0

    def send_due(self, now: float) -> float | None:
        """Send the waiting reports, or return how long they may still wait."""
        kinds = set(map(type, self.waiting))
        if now < self._patient_until and kinds <= _CAN_WAIT:
            if protocol.Finished not in kinds:
                return self._patient_until - now
            self._finish_due = self._finish_due or now + _FINISHED_WAIT_SECONDS
            newest = next(reversed(self._launches.values()), None)
            if now < self._finish_due and newest and now - newest.began < _PATIENCE_SECONDS:
                return self._finish_due - now
        if protocol.Finished in kinds:
            self._patient_until, self._finish_due = now + _PATIENCE_SECONDS, 0.0
        while reports := self.waiting[:_REPORTS_PER_FRAME]:
            del self.waiting[:_REPORTS_PER_FRAME]
            # This may block, which is how a broker that is slow holds the tasks' output back.
            self._send(self._frames(reports))
        if not self._launches:
            self._on_idle()
        return None

    def _frames(self, reports: list[protocol.Report]) -> bytes:
        """A report that cannot be encoded ends its launch, and a ``Failed`` takes its place."""
        try:
            return frame(list(map(protocol.REPORTS.pack, reports)))
        except Exception as error:
            if len(reports) > 1:
                return b"".join([self._frames([report]) for report in reports])
            serial = reports[0].serial
            instead: list[protocol.Report] = [protocol.Failed(serial, fault_note(error), 1)]
            if isinstance(reports[0], protocol.Finished):
                instead.append(protocol.Finished(serial, 1))
            if launch := self._launches.get(serial):
                launch.abort(error)
            return frame(list(map(protocol.REPORTS.pack, instead)))
