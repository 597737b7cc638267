"""One attempt at a job, as rank 0 follows it: what it logs, its time limit, and its end."""

import asyncio
import signal
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

from flux_common.formats import eventlog
from flux_common.formats.allocation import Shares
from flux_common.formats.eventlog import Encoded
from flux_common.formats.jobspec.spec import Spec
from flux_common.module import Module
from flux_common.protocol.execution import Cause, Setback
from flux_modules.job_exec.channel import Channel
from flux_modules.job_exec.recorder import Record, Recorder


class Order(NamedTuple):
    """The job manager's order to start."""

    jobid: int
    attempt: int
    spec: Spec
    environment: str | None
    overrides: dict[str, str | None]
    shares: Shares
    expiration: float


@dataclass(frozen=True, slots=True)
class Surroundings:
    module: Module
    recorder: Recorder
    channel_to: Callable[[int], Channel]
    #: From SIGTERM to SIGKILL.
    kill_seconds: float
    on_stored: Callable[["Run"], None]


@lru_cache(maxsize=64)
def _status(status: int) -> Encoded:
    return Encoded({"status": status})


class Run:
    def __init__(self, order: Order, around: Surroundings) -> None:
        self.order = order
        self.key = (order.jobid, order.attempt)
        self.finished = False
        self._around = around
        self._recorder = around.recorder
        self._timers: list[asyncio.TimerHandle] = []
        self._limit_timers: list[asyncio.TimerHandle] = []
        self._doomed = False
        self._setback: Setback | None = None
        self._began = now = around.module.now()
        lines = eventlog.line(now, "init"), eventlog.line(now, "starting")
        self._recorder.record(self.key, urgent=False).exec_lines.extend(lines)

    def begin(self) -> None:
        if self.order.expiration:
            self.expire_at(self.order.expiration)

    def guarded(self, step: Callable[..., None], *arguments: Any) -> None:
        """Take a step of this run. A fault in it ends this run, and no other."""
        try:
            step(*arguments)
        except Exception as error:
            self.abort(error)

    def abort(self, error: Exception) -> None:
        note = self._around.module.log_fault(error)
        if not self.finished:
            self._doomed = True
            self._report_setback(Setback("internal", note))
            self._end_after_fault()

    def _end_after_fault(self) -> None:
        self._finish(1 << 8)

    def expire_at(self, expiration: float) -> None:
        """Set the time limit anew. Zero is none."""
        while self._limit_timers:
            self._limit_timers.pop().cancel()
        if expiration and not self.finished:
            left, after = expiration - self._around.module.now(), self._around.module.after
            self._limit_timers.append(after(left, partial(self.guarded, self._expire)))
            if warning := self.order.spec.exec_options.warning:
                warn = partial(self.guarded, self.signal, warning[0])
                self._limit_timers.append(after(left - warning[1], warn))

    def _expire(self) -> None:
        self.fail("resource allocation expired", "timeout")
        # Not left to the job manager, which hears nothing from us while the disk is full.
        self.terminate(signal.SIGALRM)

    def signal(self, number: int) -> None:
        raise NotImplementedError

    def terminate(self, number: int) -> None:
        raise NotImplementedError

    def interrupt(self, setback: Setback, number: int, delay: float) -> None:
        """End the run through no fault of its own, with that signal after ``delay`` seconds."""
        self.fail(setback.note, setback.kind, setback.cause)
        self.terminate(number)

    def fail(self, note: str, kind: str = "exec", cause: Cause = Cause.OWN) -> None:
        """Raise a fatal exception, once. The job manager answers with the order to terminate."""
        if not (self._doomed or self.finished):
            self._doomed = True
            self._report_setback(Setback(kind, note, cause))

    def _report_setback(self, setback: Setback) -> None:
        self._setback = setback
        self._post("exception", {"setback": setback})

    def _after(self, seconds: float, callback: Callable[[], None]) -> None:
        self._timers.append(self._around.module.after(seconds, partial(self.guarded, callback)))

    def _post(self, name: str, context: dict[str, Any] | None = None) -> None:
        self._recorder.record(self.key).events.append((name, context))

    def _finish(
        self, status: int, last_output: bytes = b"", usage: tuple[float, int] | None = None
    ) -> None:
        for timer in self._timers + self._limit_timers:
            timer.cancel()
        record, now = self._recorder.record(self.key), self._around.module.now()
        context: dict[str, Any] = _status(status)
        record.exec_lines.append(eventlog.line(now, "complete", context))
        if usage:
            cputime, maxrss = usage
            text = f'{{"status":{status},"cputime":{cputime},"maxrss":{maxrss}}}'
            context = Encoded({"status": status, "cputime": cputime, "maxrss": maxrss}, text)
        closing = record
        if self.order.spec.exec_options.may_run_again:
            closing = Record()
        closing.exec_lines.append(eventlog.line(now, "done"))
        closing.output.append(last_output)
        if closing is not record:
            # The job manager writes these only if it makes no further attempt.
            context = {**context, "closing": closing.appends(), "setback": self._setback}
        self.finished = True
        record.events.append(("finish", context))
        record.on_stored.append(partial(self._around.on_stored, self))


class SimulatedRun(Run):
    """A job that only takes time (``exec.test``). It runs wholly on rank 0."""

    _HARMLESS = (signal.SIGCHLD, signal.SIGCONT, signal.SIGURG, signal.SIGWINCH)

    def begin(self) -> None:
        super().begin()
        assert self.order.spec.exec_options.simulation
        seconds, status = self.order.spec.exec_options.simulation
        self._post("start")
        if seconds != float("inf"):
            self._after(seconds, partial(self._finish, status))

    def signal(self, number: int) -> None:
        if not self.finished and number not in self._HARMLESS:
            self._finish(int(number))

    terminate = signal
