"""Reports to the job manager what has happened to runs, one batch at a time, until it is stored."""

from collections.abc import Callable
from dataclasses import dataclass, field

from flux_common.module import Module
from flux_common.protocol.execution import Appends, RunEvent, RunReport, RunReports
from flux_common.protocol.job_records import Marks

# What is not urgent, like the first lines of the exec eventlog, waits this long to share a commit.
_PATIENCE_SECONDS = 0.1


@dataclass(slots=True)
class UnsentReport:
    """What has happened to one run since its last report."""

    exec_lines: list[str] = field(default_factory=list)
    output: list[bytes] = field(default_factory=list)
    events: list[RunEvent] = field(default_factory=list)

    def appends(self) -> Appends:
        appends = []
        if self.exec_lines:
            appends.append(("guest.exec.eventlog", "".join(self.exec_lines).encode()))
        if output := b"".join(self.output):
            appends.append(("guest.output", output))
        return appends


#: A job's id and its attempt.
RunKey = tuple[int, int]


def serial_of(key: RunKey) -> int:
    """The number that names a run's launches. Every leader gives a run the same one."""
    jobid, attempt = key
    return attempt << 64 | jobid


@dataclass(slots=True)
class _Batch:
    """All of this goes into one commit."""

    reports: dict[RunKey, UnsentReport] = field(default_factory=dict)
    marks: Marks = field(default_factory=dict)
    on_stored: list[Callable[[], None]] = field(default_factory=list)


class Recorder:
    """``marks`` begin as those in the KVS, and are kept up to date."""

    def __init__(self, module: Module, marks: dict[str, int]) -> None:
        self.marks = marks
        self._module = module
        self._waiting = _Batch()
        self._sent: _Batch | None = None
        self._in_flight = False
        self._urgent = False
        self._timer_set = False

    def record(self, run: RunKey, urgent: bool = True) -> UnsentReport:
        """The report to add this run's news to."""
        record = self._waiting.reports.get(run)
        if record is None:
            record = self._waiting.reports[run] = UnsentReport()
        if urgent:
            self.flush_soon()
        elif not self._timer_set:
            self._timer_set = True
            self._module.after(_PATIENCE_SECONDS, self._lose_patience)
        return record

    def mark(self, name: str, value: int | None) -> None:
        """Store a mark together with the news so far, or delete it with None."""
        if value is not None:
            self._waiting.marks[name] = self.marks[name] = value
        elif self.marks.pop(name, None) is not None:
            self._waiting.marks[name] = None
            self.flush_soon()

    def when_stored(self, callback: Callable[[], None]) -> None:
        """Call this once the news so far is committed."""
        self._waiting.on_stored.append(callback)
        self.flush_soon()

    def flush_soon(self) -> None:
        self._urgent = True
        self._module.later(self._flush)

    def _lose_patience(self) -> None:
        self._timer_set = False
        self.flush_soon()

    def _flush(self) -> None:
        if self._in_flight or not self._urgent:
            return
        if not self._sent:
            self._sent, self._waiting, self._urgent = self._waiting, _Batch(), False
        batch = self._sent
        if not (batch.reports or batch.marks):
            self._stored(None)
            return
        self._in_flight = True
        reports = [RunReport(*key, r.appends(), r.events) for key, r in batch.reports.items()]
        message = RunReports(reports, batch.marks)
        self._module.call("job-manager.report", message, self._stored, self._refused)

    def _stored(self, _: None) -> None:
        sent, self._sent, self._in_flight = self._sent, None, False
        for callback in sent.on_stored if sent else ():
            callback()
        if self._urgent:
            self._module.later(self._flush)

    def _refused(self, _: OSError) -> None:
        # The job manager is away. The batch goes again with the next news, or on its return.
        self._in_flight = False
