"""Follows many jobs by their events: counts them, shows their output, and finds the exit code."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from flux._jobs.status import exit_code
from flux.core.handle import Flux
from flux.job import JobID
from flux_cmd.submission.outlets import Pair
from flux_cmd.terminal import printable

if TYPE_CHECKING:
    from flux.job.event import JobEventWatchFuture
    from flux_cmd.job_output import OutputPrinter
    from flux_cmd.submission.progress import Progress


@dataclass(slots=True)
class _Job:
    outlets: Pair
    began: float = 0.0
    exit_code: int = 0
    is_running: bool = False
    has_logs_open: bool = False


@dataclass
class Follower:
    handle: Flux
    #: The event to wait for. One that starts with ``exec.`` is in the exec eventlog.
    wait_event: str
    show_output: bool
    label_io: bool
    verbose: int

    def __post_init__(self) -> None:
        self.exit_code = self.succeeded = self.failed = 0
        #: Called when a log has been read to its end.
        self.on_log_end: Callable[[], None] = lambda: None
        self._jobs: dict[int, _Job] = {}
        self._running = self.open_logs = 0
        self._reads_exec = self.wait_event.startswith("exec.") or self.verbose > 1

    @property
    def is_idle(self) -> bool:
        return not self._jobs and not self.open_logs

    def events_needed(self, for_tally: bool) -> list[str] | None:
        """Their names for ``job-manager.submit-follow``, or None for all."""
        if self.verbose:
            return None
        names = ["exception", "failure", "retry"]
        # Otherwise the end of the stream says enough, and jobs that succeed cost no message.
        if for_tally or self.show_output or self.wait_event != "clean":
            names += ["alloc", "clean", self.wait_event]
        return names

    def tally(self) -> tuple[int, str]:
        active = f"PD:{len(self._jobs) - self._running} R:{self._running}"
        return self.succeeded + self.failed, f"{active} CD:{self.succeeded} F:{self.failed}"

    def add(self, jobid: int, outlets: Pair) -> None:
        self._jobs[jobid] = _Job(outlets)

    def count(self, exit_code: int) -> None:
        self.exit_code = max(self.exit_code, exit_code)
        self.succeeded += not exit_code
        self.failed += bool(exit_code)

    def done(self, jobid: int) -> None:
        if job := self._jobs.pop(jobid, None):
            self._running -= job.is_running
            self.count(job.exit_code)

    def on_event(self, jobid: int, timestamp: float, name: str, context: Any) -> None:
        if not (job := self._jobs.get(jobid)):
            return
        job.began = job.began or timestamp
        if self.verbose > 1:
            _tell(jobid, job, timestamp, name, context)
        if name in ("alloc", "retry"):
            self._running += (name == "alloc") - job.is_running
            job.is_running, job.exit_code = name == "alloc", 0
            if not job.has_logs_open:
                self._read_logs(jobid, job)
        elif name == "exception":
            details = f"type={context['type']} severity={context['severity']} {context['note']}"
            job.outlets.stderr.say(f"{JobID(jobid)}: job.exception: {printable(details)}")
            job.exit_code = job.exit_code or int(context["severity"] == 0)
        elif name == "finish":
            status = context["status"]
            job.exit_code = exit_code(status) or job.exit_code
            if self.verbose:
                outcome = f"{'failed' if status else 'complete'}: status={status}"
                _tell(jobid, job, timestamp, outcome, None)
        if name in (self.wait_event, "clean"):
            self.done(jobid)

    def _read_logs(self, jobid: int, job: _Job) -> None:
        if not self.show_output and not self._reads_exec:
            return
        from flux.job.event import event_watch_async
        from flux_cmd.job_output import OutputPrinter

        job.has_logs_open = True
        self.open_logs += self.show_output + self._reads_exec
        if self.show_output:
            files: Any = job.outlets
            printer = OutputPrinter(files[0], files[1], self.label_io, f"{JobID(jobid)}: ")
            event_watch_async(self.handle, jobid, "guest.output").then(self._on_output, printer)
        if self._reads_exec:
            log = event_watch_async(self.handle, jobid, "guest.exec.eventlog")
            log.then(self._on_exec, jobid, job)

    def _on_output(self, log: "JobEventWatchFuture", printer: "OutputPrinter") -> None:
        if event := log.get_event():
            printer.show(event)
        else:
            self._log_ended()

    def _on_exec(self, log: "JobEventWatchFuture", jobid: int, job: _Job) -> None:
        if not (event := log.get_event(autoreset=False)):
            self._log_ended()
            return
        if self.verbose > 1:
            _tell(jobid, job, event.timestamp, f"exec.{event.name}", event.context)
        if f"exec.{event.name}" == self.wait_event:
            log.cancel()
            self.done(jobid)
            self._log_ended()
        else:
            log.reset()

    def _log_ended(self) -> None:
        self.open_logs -= 1
        self.on_log_end()


def _tell(jobid: int, job: _Job, timestamp: float, what: str, context: Any) -> None:
    from flux._jobs.eventlog import compact_json

    details = f" {compact_json(context)}" if context else ""
    job.outlets.stderr.say(f"{JobID(jobid)}: {timestamp - job.began:.3f}s: {what}{details}")


def progress_bar(total: int, began: float | None = None) -> "Progress | None":
    if not sys.stdout.isatty():
        print("flux: WARNING: stdout is not a tty. Ignoring --progress option", file=sys.stderr)
        return None
    from flux_cmd.submission.progress import Progress

    return Progress(total, began)
