"""Submits many jobs, a few requests at a time, and follows them if asked to."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TextIO

from flux.constants import FLUX_RPC_STREAMING
from flux.core.handle import Flux
from flux.job import JobID
from flux.job._submission import Submission, requests
from flux.rpc import RPC
from flux_cmd import cli, job_status

if TYPE_CHECKING:
    from flux.job.event import JobEventWatchFuture
    from flux_cmd.job_output import OutputPrinter
    from flux_cmd.submission.progress import Progress

_REQUESTS_IN_FLIGHT = 2


@dataclass
class Bulk:
    handle: Flux
    #: The event to wait for. One that starts with ``exec.`` is in the exec eventlog.
    wait_event: str | None
    watch: bool
    label_io: bool
    quiet: bool
    verbose: int
    progress: "Progress | None"
    stdout: TextIO
    stderr: TextIO

    def run(self, submissions: Iterable[Submission]) -> int:
        """Returns the highest exit code of the jobs that were waited for, or 1 after an error."""
        self._requests = requests(submissions)
        self._exit_code = self._submitted = self._succeeded = self._failed = 0
        self._waiting: set[int] = set()
        self._running: set[int] = set()
        self._doomed: set[int] = set()
        self._refusals: set[str] = set()
        self._unanswered = self._open_logs = 0
        for _ in range(_REQUESTS_IN_FLIGHT):
            self._send_next()
        try:
            self.handle.reactor_run()
        finally:
            if self.progress:
                self.progress.finish()
        return self._exit_code

    def _send_next(self) -> None:
        if (payload := next(self._requests, None)) is None:
            return
        self._unanswered += 1
        if not self.wait_event:
            self.handle.rpc("job-manager.submit", payload).then(self._on_response, [])
            return
        if self.verbose < 2:
            payload["events"] = ["exception", "failure"]
            # Otherwise the end of the stream says enough, and jobs that succeed cost no message.
            if self.progress or self._has_logs or self.wait_event != "clean":
                payload["events"] += ["alloc", "clean", self.wait_event]
        stream = self.handle.rpc("job-manager.submit-follow", payload, flags=FLUX_RPC_STREAMING)
        stream.then(self._on_response, [])

    @property
    def _has_logs(self) -> bool:
        return self.watch or (self.wait_event or "").startswith("exec.")

    def _on_response(self, future: RPC, ids: list[int]) -> None:
        response = future._next() if self.wait_event else future.get()
        if response is None:
            for jobid in ids:
                self._done(jobid)
        elif "ids" in response:
            ids += [answer for answer in response["ids"] if isinstance(answer, int)]
            self._on_ids(ids, response["ids"])
        else:
            for event in response["events"]:
                self._on_event(*event)
        self._after_news()

    def _on_ids(self, ids: list[int], answers: list[Any]) -> None:
        self._submitted += len(answers)
        self._failed += len(answers) - len(ids)
        if self.wait_event:
            self._waiting.update(ids)
        if ids and not self.quiet:
            self._print(self.stdout, "\n".join(str(JobID(jobid)) for jobid in ids))
        for _, sentence in (answer for answer in answers if not isinstance(answer, int)):
            self._exit_code = max(self._exit_code, 1)
            if sentence not in self._refusals:
                self._refusals.add(sentence)
                cli.warn(sentence)
        self._unanswered -= 1
        self._send_next()

    def _on_event(self, jobid: int, timestamp: float, name: str, context: Any) -> None:
        if jobid not in self._waiting:
            return
        if self.verbose > 1:
            self._print(self.stderr, f"{JobID(jobid)}: {timestamp:.6f} {name} {context or ''}")
        if name == "alloc" and jobid not in self._running:
            self._running.add(jobid)
            if self._has_logs:
                self._watch_logs(jobid)
        elif name == "exception":
            details = f"type={context['type']} severity={context['severity']} {context['note']}"
            self._print(self.stderr, f"{JobID(jobid)}: job.exception: {details}")
            if context["severity"] == 0:
                self._doom(jobid, 1)
        elif name == "finish" and context["status"]:
            self._doom(jobid, job_status.exit_code(context["status"]))
            if self.verbose:
                self._print(self.stderr, f"{JobID(jobid)}: failed: status={context['status']}")
        if name == "clean" and self.wait_event != name and not self._has_logs:
            self._doom(jobid, 1)
        if name in (self.wait_event, "clean"):
            self._done(jobid)

    def _doom(self, jobid: int, exit_code: int) -> None:
        self._doomed.add(jobid)
        self._exit_code = max(self._exit_code, exit_code)

    def _done(self, jobid: int) -> None:
        if jobid in self._waiting:
            self._failed += jobid in self._doomed
            self._succeeded += jobid not in self._doomed
        for jobs in (self._waiting, self._running, self._doomed):
            jobs.discard(jobid)

    def _watch_logs(self, jobid: int) -> None:
        from flux.job.event import event_watch_async
        from flux_cmd.job_output import OutputPrinter

        self._open_logs += 1
        if self.watch:
            files = self.stdout.buffer, self.stderr.buffer
            printer = OutputPrinter(*files, self.label_io, f"{JobID(jobid)}: ", redirects=False)
            event_watch_async(self.handle, jobid, "guest.output").then(self._on_output, printer)
        else:
            event_watch_async(self.handle, jobid, "guest.exec.eventlog").then(self._on_exec, jobid)

    def _on_output(self, future: "JobEventWatchFuture", printer: "OutputPrinter") -> None:
        if event := future.get_event():
            if self.progress and event.context.get("data"):
                self.progress.clear()
            printer.show(event)
        else:
            self._open_logs -= 1
            self._after_news()

    def _on_exec(self, future: "JobEventWatchFuture", jobid: int) -> None:
        event = future.get_event(autoreset=False)
        if event and f"exec.{event.name}" != self.wait_event:
            future.reset()
            return
        future.cancel()
        if event:
            self._done(jobid)
        else:
            self._exit_code = max(self._exit_code, 1)
        self._open_logs -= 1
        self._after_news()

    def _after_news(self) -> None:
        if self.progress and self.wait_event:
            running, ended = len(self._running), self._succeeded + self._failed
            pending = len(self._waiting) - running
            counts = f"PD:{pending} R:{running} CD:{self._succeeded} F:{self._failed}"
            self.progress.update(ended, counts)
        elif self.progress:
            self.progress.update(self._submitted, f"Submitted {self._submitted}")
        if not (self._unanswered or self._waiting or self._open_logs):
            self.handle.reactor_stop()

    def _print(self, file: TextIO, text: str) -> None:
        if self.progress and file in (sys.stdout, sys.stderr):
            self.progress.clear()
        print(text, file=file, flush=True)
