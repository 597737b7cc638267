"""Connects this terminal to a job: its output, our input, our signals, its exit code."""

import signal
import sys
import time
from dataclasses import dataclass

from flux.core.handle import Flux
from flux.future import Future
from flux.job import JobID
from flux.job._control import cancel_async, kill_async
from flux.job.event import EventLogEvent, JobEventWatchFuture, event_watch_async
from flux_cmd import job_status
from flux_cmd.job_output import OutputPrinter
from flux_cmd.stdin import StdinPump

_FORWARDED = [signal.SIGTERM, signal.SIGHUP, signal.SIGALRM, signal.SIGUSR1, signal.SIGUSR2]
_SECOND_KEY_SECONDS = 2.0


@dataclass
class Attachment:
    handle: Flux
    jobid: JobID
    label_io: bool = False
    show_events: bool = False
    show_exec: bool = False
    quiet: bool = False
    read_only: bool = False
    stdin_ranks: str | None = None

    def run(self) -> int:
        """Follow the job to its end, and return its exit code."""
        self._began = 0.0
        self._status: int | None = None
        self._failed = self._detached = False
        self._interrupted_at = float("-inf")
        self._pump: StdinPump | None = None
        self._open_logs = 0
        self._printer = OutputPrinter(
            sys.stdout.buffer, sys.stderr.buffer, self.label_io, redirects=not self.quiet
        )
        self._watch("eventlog")
        caught = [] if self.read_only else [*_FORWARDED, signal.SIGINT, signal.SIGTSTP]
        wanted = [int(number) for number in caught if signal.getsignal(number) != signal.SIG_IGN]
        with self.handle._reactor.catching(wanted, self._on_signal):
            self.handle.reactor_run()
        if self._detached:
            return 0
        if self._status:
            _say(f"flux-job: {job_status.in_words(self._status)}")
        return job_status.exit_code(self._status or 0) or int(self._failed)

    def _watch(self, log: str) -> None:
        self._open_logs += 1
        event_watch_async(self.handle, self.jobid, log).then(self._on_event, log)

    def _on_event(self, future: JobEventWatchFuture, log: str) -> None:
        event = future.get_event()
        if event is None:
            self._open_logs -= 1
            if not self._open_logs:
                self.handle.reactor_stop()
        elif log == "eventlog":
            self._on_job_event(event)
        elif log == "guest.output":
            self._printer.show(event)
        else:
            self._show("exec", event)

    def _on_job_event(self, event: EventLogEvent) -> None:
        self._began = self._began or event.timestamp
        context = event.context
        if event.name == "exception":
            self._failed |= context["severity"] == 0
            details = f"type={context['type']} severity={context['severity']} {context['note']}"
            _say(f"{event.timestamp - self._began:.3f}s: job.exception {self.jobid} {details}")
        elif self.show_events:
            self._show("job", event)
        if event.name == "alloc" and self._open_logs == 1:
            self._watch("guest.output")
            if self.show_exec:
                self._watch("guest.exec.eventlog")
        elif event.name == "start" and not self.read_only and not self._pump:
            self._pump = StdinPump(self.handle, self._send_input)
        elif event.name == "finish":
            self._status = context["status"]
            if self._pump:
                self._pump.stop()

    def _show(self, log: str, event: EventLogEvent) -> None:
        when = event.timestamp - self._began
        _say(f"{when:.3f}s: {log}.{event.name} {event.context_string}".rstrip())

    def _send_input(self, data: bytes, end: bool) -> list[Future]:
        payload = {"id": int(self.jobid), "data": data, "end": end, "ranks": self.stdin_ranks}
        return [self.handle.rpc("job-exec.input", payload, 0)]

    def _on_signal(self, number: int) -> None:
        second_key = time.monotonic() - self._interrupted_at < _SECOND_KEY_SECONDS
        if number == signal.SIGINT and second_key:
            cancel_async(self.handle, self.jobid, "interrupted by ctrl-C")
        elif number == signal.SIGINT:
            self._interrupted_at = time.monotonic()
            _say("flux-job: one more ctrl-C within 2s to cancel or ctrl-Z to detach")
        elif number == signal.SIGTSTP and second_key:
            _say("flux-job: detaching...")
            self._detached = True
            self.handle.reactor_stop()
        elif number == signal.SIGTSTP:
            signal.raise_signal(signal.SIGSTOP)
        else:
            kill_async(self.handle, self.jobid, number).then(self._signalled, number)

    def _signalled(self, future: Future, number: int) -> None:
        try:
            future.get()
        except OSError:
            # Nothing runs yet to take the signal, and whoever sent it wants us gone.
            if number in (signal.SIGTERM, signal.SIGHUP):
                cancel_async(self.handle, self.jobid, f"flux job attach got signal {number}")


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
