"""The future of a job that runs through a ``FluxExecutor``."""

import concurrent.futures
import logging
import os
import threading
from collections.abc import Callable
from typing import Any

from flux.job._id import JobID
from flux.job.event import MAIN_EVENTS, EventLogEvent, JobException, event_of

_LOGGER = logging.getLogger("flux.job.executor")

JobIdCallback = Callable[["FluxExecutorFuture"], object]
EventCallback = Callable[["FluxExecutorFuture", EventLogEvent], object]
_Event = tuple[float, str, dict[str, Any] | None]


def _guarded(callback: Callable[..., object], *args: Any) -> None:
    """Run a callback. If it raises, that is logged, and affects nothing else."""
    try:
        callback(*args)
    except BaseException as error:
        in_main_thread = threading.current_thread() is threading.main_thread()
        if isinstance(error, KeyboardInterrupt) and in_main_thread:
            raise
        _LOGGER.exception("the callback %r raised", callback)


class FluxExecutorFuture(concurrent.futures.Future[int]):
    """Its result is the job's exit code, or minus the signal if the job's wait status has one.

    A task that a signal kills counts as having exited with 128 plus the signal, as in a shell.
    It is done at ``finish``, or at a fatal exception, which is raised as ``JobException``.
    ``cancel`` succeeds until the job has been sent; after that, use ``flux.job.cancel``.
    Callbacks run in the executor's thread, or at once in the caller's for what is past.
    """

    EVENTS = MAIN_EVENTS

    _condition: threading.Condition

    def __init__(self, owning_thread_id: int | None = None) -> None:
        super().__init__()
        self.__thread = owning_thread_id
        self.__jobid: JobID | None = None
        self.__jobid_known: threading.Event | None = None
        self.__jobid_callbacks: list[JobIdCallback] | None = []
        self.__events: list[_Event] = []
        self.__event_callbacks: list[tuple[str, EventCallback]] = []
        self.__over = False

    def jobid(self, timeout: float | None = None) -> JobID:
        """Wait for the job's id. Raises ``RuntimeError`` if it could not be submitted."""
        with self._condition:
            if pending := self.__jobid is None and not self.done():
                self.__refuse_deadlock(timeout)
                known = self.__jobid_known = self.__jobid_known or threading.Event()
        if pending and not known.wait(timeout):
            raise concurrent.futures.TimeoutError
        if self.__jobid is None:
            error = self.exception()
            raise RuntimeError(f"job could not be submitted due to {error!r}") from error
        return self.__jobid

    def result(self, timeout: float | None = None) -> int:
        self.__refuse_deadlock(timeout)
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self.__refuse_deadlock(timeout)
        return super().exception(timeout)

    def cancel(self) -> bool:
        if canceled := super().cancel():
            self._set_jobid(self.__jobid)
        return canceled

    def set_exception(self, exception: BaseException | None) -> None:
        super().set_exception(exception)
        self._set_jobid(self.__jobid)

    def add_done_callback(self, fn: Callable[[Any], object]) -> Any:
        super().add_done_callback(lambda future: _guarded(fn, future))
        return self

    def add_jobid_callback(self, callback: JobIdCallback) -> "FluxExecutorFuture":
        """Call ``callback(future)`` once ``jobid`` no longer waits: it may raise, though."""
        with self._condition:
            if self.__jobid_callbacks is not None:
                self.__jobid_callbacks.append(callback)
                return self
        _guarded(callback, self)
        return self

    def add_event_callback(self, event: str, callback: EventCallback) -> "FluxExecutorFuture":
        """Call ``callback(future, event)`` once for each event of that name, past ones too."""
        if event not in self.EVENTS:
            raise ValueError(f"{event!r} is not one of {', '.join(sorted(self.EVENTS))}")
        with self._condition:
            past = [seen for seen in self.__events if seen[1] == event]
            if not self.__over:
                self.__event_callbacks.append((event, callback))
        for seen in past:
            _guarded(callback, self, event_of(*seen))
        return self

    def __refuse_deadlock(self, timeout: float | None) -> None:
        if timeout is None and threading.get_ident() == self.__thread and not self.done():
            raise RuntimeError("a callback cannot wait for a future of its own executor")

    # Only the executor's thread calls these.

    def _set_jobid(self, jobid: JobID | None) -> None:
        with self._condition:
            self.__jobid = jobid
            callbacks, self.__jobid_callbacks = self.__jobid_callbacks, None
            if self.__jobid_known:
                self.__jobid_known.set()
        for callback in callbacks or ():
            _guarded(callback, self)

    def _events_seen(self) -> int:
        return len(self.__events)

    def _add_event(self, timestamp: float, name: str, context: dict[str, Any] | None) -> None:
        seen = (timestamp, name, context)
        with self._condition:
            self.__events.append(seen)
            callbacks = [callback for wanted, callback in self.__event_callbacks if wanted == name]
            if name == "clean":
                self.__over, self.__event_callbacks = True, []
        for callback in callbacks:
            _guarded(callback, self, event_of(*seen))
        if name == "finish" and context:
            self._settle(_exit_code(context["status"]))
        elif name == "exception" and context and not context["severity"]:
            self._settle(JobException(event_of(*seen)))

    def _settle(self, outcome: int | BaseException) -> None:
        """Set the result or the exception, unless the future has one already."""
        if self.done():
            return
        if isinstance(outcome, BaseException):
            self.set_exception(outcome)
        else:
            self.set_result(outcome)


def _exit_code(status: int) -> int:
    return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
