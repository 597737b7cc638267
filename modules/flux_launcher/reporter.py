"""Sends the launcher's reports to its broker.

A message wakes at least two more processes, which costs about as much as starting a task. So in
a stream of short jobs reports wait a little for others. A node that is not so busy reports at once.
"""

import os
import socket
import traceback

from flux_common.errors import describe
from flux_common.protocol.launcher import (
    REPORTS,
    Exited,
    Failed,
    Finished,
    Report,
    Started,
)
from flux_common.protocol.wire import frame
from flux_launcher.state import Node

# A report holds at most one read of a pipe, which escaping can make three times as long.
_REPORTS_PER_FRAME = 32
# The news that a job has started waits this long for the news that it has finished.
_PATIENCE_SECONDS = 0.02
# And that waits this long for another job that has only just begun.
_COMPANY_SECONDS = 0.004
_MAX_CAUSE = 1000
_CAN_WAIT = {Started, Exited, Finished}


def fault_note(error: Exception) -> str:
    """Of an error that nothing was ready for. It is short, and can always be sent."""
    what = describe(error) if isinstance(error, OSError) else f"{type(error).__name__}: {error}"
    note = f"the launcher cannot go on with this: {what[:_MAX_CAUSE]}"
    for place, line in list(traceback.walk_tb(error.__traceback__))[-1:]:
        note += f" ({os.path.basename(place.f_code.co_filename)}, line {line})"
    return note.encode(errors="backslashreplace").decode()


class Reporter:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._patient_until = 0.0
        self._finish_due = 0.0

    def send_due(self, node: Node, now: float) -> float | None:
        """Returns how long the reports may yet wait, if they do."""
        kinds = set(map(type, node.reports))
        if now < self._patient_until and kinds <= _CAN_WAIT:
            if Finished not in kinds:
                return self._patient_until - now
            self._finish_due = self._finish_due or now + _COMPANY_SECONDS
            newest = next(reversed(node.launches.values()), None)
            if now < self._finish_due and newest and now - newest.began < _PATIENCE_SECONDS:
                return self._finish_due - now
        if Finished in kinds:
            self._patient_until, self._finish_due = now + _PATIENCE_SECONDS, 0.0
        while node.reports:
            reports, node.reports = node.reports, []
            for start in range(0, len(reports), _REPORTS_PER_FRAME):
                # This may block, which is how a broker that is slow holds the tasks' output back.
                self._connection.sendall(_frames(node, reports[start : start + _REPORTS_PER_FRAME]))
        if not node.launches:
            node.limits.idle()
        return None


def _frames(node: Node, reports: list[Report]) -> bytes:
    """A report that cannot be sent ends its launch, and an exception takes its place."""
    try:
        return frame(list(map(REPORTS.pack, reports)))
    except Exception as error:
        if len(reports) > 1:
            return b"".join([_frames(node, [report]) for report in reports])
        serial = reports[0].serial
        instead: list[Report] = [Failed(serial, fault_note(error), 1)]
        if isinstance(reports[0], Finished):
            instead.append(Finished(serial, 1))
        if shell := node.launches.get(serial):
            shell.abort()
        return frame(list(map(REPORTS.pack, instead)))
