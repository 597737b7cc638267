"""Sends the launcher's reports to its broker.

A message wakes at least two more processes, which costs about as much as starting a task. So in
a stream of short jobs reports wait a little for others. A node that is not so busy reports at once.
"""

import socket

from flux._wire import frame
from flux_modules._launcher.node import Node

# A report holds at most one read of a pipe, which escaping can make three times as long.
_REPORTS_PER_FRAME = 32
# The news that a job has started waits this long for the news that it has finished.
_PATIENCE_SECONDS = 0.02
# And that waits this long for another job that has only just begun.
_COMPANY_SECONDS = 0.004
_CAN_WAIT = {"started", "exited", "finished"}


class Reporter:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._patient_until = 0.0
        self._finish_due = 0.0

    def send_due(self, node: Node, now: float) -> float | None:
        """Returns how long the reports may yet wait, if they do."""
        names = {report[0] for report in node.reports}
        if now < self._patient_until and names <= _CAN_WAIT:
            if "finished" not in names:
                return self._patient_until - now
            self._finish_due = self._finish_due or now + _COMPANY_SECONDS
            newest = next(reversed(node.launches.values()), None)
            if now < self._finish_due and newest and now - newest.began < _PATIENCE_SECONDS:
                return self._finish_due - now
        if "finished" in names:
            self._patient_until, self._finish_due = now + _PATIENCE_SECONDS, 0.0
        reports, node.reports = node.reports, []
        # This may block, which is how a broker that is slow holds the tasks' output back.
        for start in range(0, len(reports), _REPORTS_PER_FRAME):
            self._connection.sendall(frame(reports[start : start + _REPORTS_PER_FRAME]))
        if not node.launches:
            node.limits.idle()
        return None
