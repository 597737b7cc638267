"""Sends the launcher's reports to its broker.

A message wakes at least two more processes, which costs about as much as starting a task. So in
a stream of short jobs, reports wait a little to share one. A node that is not busy reports at once.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from flux_common.protocol.launcher import REPORTS, Exited, Failed, Finished, Report, Started
from flux_common.protocol.wire import frame
from flux_launcher.guard import fault_note
from flux_launcher.launch.local_launch import LocalLaunch

# A report holds at most one read of a pipe, which escaping can make three times as long.
_REPORTS_PER_FRAME = 32
# For this long after a ``Finished`` has been sent, these kinds of report wait for the next one.
_PATIENCE_SECONDS = 0.02
_CAN_WAIT = {Started, Exited, Finished}
# A ``Finished`` itself waits this long for that of a launch which has only just begun.
_FINISHED_WAIT_SECONDS = 0.004


@dataclass(eq=False)
class Reporter:
    _send: Callable[[bytes], None]
    _launches: dict[int, LocalLaunch]
    #: Called when all has been sent, and no launch is left.
    _on_idle: Callable[[], None]
    waiting: list[Report] = field(default_factory=list)
    _patient_until: float = 0.0
    _finish_due: float = 0.0

    def send_due(self, now: float) -> float | None:
        """Send the waiting reports, or return how long they may still wait."""
        kinds = set(map(type, self.waiting))
        if now < self._patient_until and kinds <= _CAN_WAIT:
            if Finished not in kinds:
                return self._patient_until - now
            self._finish_due = self._finish_due or now + _FINISHED_WAIT_SECONDS
            newest = next(reversed(self._launches.values()), None)
            if now < self._finish_due and newest and now - newest.began < _PATIENCE_SECONDS:
                return self._finish_due - now
        if Finished in kinds:
            self._patient_until, self._finish_due = now + _PATIENCE_SECONDS, 0.0
        while reports := self.waiting[:_REPORTS_PER_FRAME]:
            del self.waiting[:_REPORTS_PER_FRAME]
            # This may block, which is how a broker that is slow holds the tasks' output back.
            self._send(self._frames(reports))
        if not self._launches:
            self._on_idle()
        return None

    def _frames(self, reports: list[Report]) -> bytes:
        """A report that cannot be encoded ends its launch, and a ``Failed`` takes its place."""
        try:
            return frame(list(map(REPORTS.pack, reports)))
        except Exception as error:
            if len(reports) > 1:
                return b"".join([self._frames([report]) for report in reports])
            serial = reports[0].serial
            instead: list[Report] = [Failed(serial, fault_note(error), 1)]
            if isinstance(reports[0], Finished):
                instead.append(Finished(serial, 1))
            if launch := self._launches.get(serial):
                launch.abort(error)
            return frame(list(map(REPORTS.pack, instead)))
