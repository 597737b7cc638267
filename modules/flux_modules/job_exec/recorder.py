"""Reports to the job manager what has happened to runs, one batch at a time, until it is stored."""

from collections.abc import Callable
from dataclasses import dataclass, field

from flux_common.module import Module
from flux_common.protocol.execution import Appends, RunEvent, RunReport, RunReports

# What is not urgent, like the first lines of the exec eventlog, waits this long to share a commit.
_PATIENCE_SECONDS = 0.1


@dataclass(slots=True)
class UnsentReport:
    """What has happened to one run since its last report."""

    exec_lines: list[str] = field(default_factory=list)
    output: list[bytes] = field(default_factory=list)
    events: list[RunEvent] = field(default_factory=list)
    on_stored: list[Callable[[], None]] = field(default_factory=list)

    def appends(self) -> Appends:
        appends = []
        if self.exec_lines:
            appends.append(("guest.exec.eventlog", "".join(self.exec_lines).encode()))
        if output := b"".join(self.output):
            appends.append(("guest.output", output))
        return appends


#: A job's id and its attempt.
RunKey = tuple[int, int]


class Recorder:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._waiting: dict[RunKey, UnsentReport] = {}
        self._sent: dict[RunKey, UnsentReport] = {}
        self._in_flight = False
        self._urgent = False
        self._timer_set = False

    def record(self, run: RunKey, urgent: bool = True) -> UnsentReport:
        """The report to add this run's news to."""
        record = self._waiting.get(run)
        if record is None:
            record = self._waiting[run] = UnsentReport()
        if urgent:
            self.flush_soon()
        elif not self._timer_set:
            self._timer_set = True
            self._module.after(_PATIENCE_SECONDS, self._lose_patience)
        return record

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
            self._sent, self._waiting, self._urgent = self._waiting, {}, False
        if self._sent:
            self._in_flight = True
            reports = [RunReport(*key, r.appends(), r.events) for key, r in self._sent.items()]
            self._module.call(
                "job-manager.report", RunReports(reports), self._stored, self._refused
            )

    def _stored(self, _: None) -> None:
        sent, self._sent, self._in_flight = self._sent, {}, False
        for record in sent.values():
            for callback in record.on_stored:
                callback()
        if self._urgent:
            self._module.later(self._flush)

    def _refused(self, _: OSError) -> None:
        # The job manager is away. The batch goes again with the next news, or on its return.
        self._in_flight = False
