"""Takes the orders of ``flux_common.protocol.launcher``, and hands each to its launch."""

import json
from collections.abc import Callable
from functools import partial

from flux_common.errors import describe
from flux_common.host.reading import MAX_SETTINGS
from flux_common.protocol import launcher as protocol
from flux_common.protocol.wire import loads
from flux_launcher.environment import BaseEnvironment
from flux_launcher.guard import fault_note
from flux_launcher.launch.deferred import DeferredWork
from flux_launcher.launch.local_launch import LocalLaunch
from flux_launcher.launch.task_context import NodeFacts, TaskContext
from flux_launcher.reporter import Reporter
from flux_launcher.seam import System


class Launcher:
    """``send`` takes a frame of reports to the broker."""

    def __init__(self, system: System, node: NodeFacts, send: Callable[[bytes], None]) -> None:
        #: The launches that have not been reported as finished, by serial, the oldest first.
        self.launches: dict[int, LocalLaunch] = {}
        self._system = system
        self._node = node
        self._deferred = DeferredWork(system.clock)
        self._reporter = Reporter(send, self.launches, system.limits.idle)
        self._report = self._reporter.waiting.append
        self._environments: dict[int | None, BaseEnvironment | str] = {None: BaseEnvironment({})}

    def obey(self, orders: bytes) -> None:
        for order in map(protocol.ORDERS.unpack, loads(orders)):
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
