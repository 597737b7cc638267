"""What the caller gets back: futures, errors, and the status of an executor."""

from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from concurrent.futures._base import CANCELLED_AND_NOTIFIED, FINISHED, PENDING, RUNNING
from typing import NamedTuple, NoReturn, TypeVar

T = TypeVar("T")


class WorkerDied(RuntimeError):
    """The worker died in each attempt at a call. The message says how the last one did."""


class WorkerStartError(RuntimeError):
    """There is no worker, and new ones fail to start. The message says why."""


class TimeLimitExceeded(TimeoutError):
    """A call ran past its time limit, and was killed."""


class RemoteTraceback(Exception):
    """The ``__cause__`` of an exception that a call raised. Its text is the worker's traceback."""


class CallFuture(Future[T]):
    """The future of a call. It counts as running once the call has been sent to a worker."""

    _on_cancel: Callable[["CallFuture[T]", bool], None]

    def cancel(self, force: bool = False) -> bool:
        """With ``force``, a running call is cancelled too, by killing its worker."""
        with self._condition:
            was_running = self._state == RUNNING
            if self._state == CANCELLED_AND_NOTIFIED:
                return True
            if self._state == FINISHED or (was_running and not force):
                return False
            # The base class would leave ``wait`` waiting until the call's turn had come.
            self._state = CANCELLED_AND_NOTIFIED
            for waiter in self._waiters:
                waiter.add_cancelled(self)
            self._condition.notify_all()
        self._on_cancel(self, was_running)
        self._invoke_callbacks()  # type: ignore[attr-defined]
        return True

    def result(self, timeout: float | None = None) -> T:
        value = super().result(timeout)
        # The base class returns None if the exception is false, as one with no length is.
        if self._exception is not None:
            raise self._exception
        return value

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a future is replaced by its result only where it is an argument by itself, "
            "not inside a list, a function or another object"
        )

    def _start(self) -> bool:
        """Whether the call is still wanted. It is asked before every attempt."""
        with self._condition:
            if self._state == PENDING:
                self._state = RUNNING
            return self._state == RUNNING

    def _succeed(self, value: T) -> None:
        try:
            self.set_result(value)
        except InvalidStateError:
            pass  # It was cancelled meanwhile, or this is its second result.

    def _fail(self, error: BaseException) -> None:
        try:
            self.set_exception(error)
        except InvalidStateError:
            pass


class WorkerStatus(NamedTuple):
    jobid: int | None
    host: str
    pid: int
    #: The name of the function that it runs, or None if it is idle.
    function: str | None
    #: How long it has been running that call, or has been idle.
    seconds: float
    #: The calls that it holds besides.
    prefetched: int


class Status(NamedTuple):
    """What an executor is doing. ``print`` shows it as a table."""

    workers: list[WorkerStatus]
    #: The calls that no worker has.
    waiting: int
    #: Why they wait, in sentences.
    reasons: list[str]

    def __str__(self) -> str:
        lines = [f"workers: {len(self.workers)}, waiting calls: {self.waiting}", *self.reasons]
        for worker in self.workers:
            doing = f"{worker.function or 'idle'} for {worker.seconds:.1f} s"
            more = f", and {worker.prefetched} more" if worker.prefetched else ""
            lines.append(f"{worker.jobid!s:<14} {worker.host} pid {worker.pid}: {doing}{more}")
        return "\n".join(lines)
