"""Run jobs in the manner of ``concurrent.futures``."""

import atexit
import itertools
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from flux.core.handle import Flux
from flux.job._executor_future import FluxExecutorFuture
from flux.job._executor_thread import ExecutorThread
from flux.job._id import JobID
from flux.job._submission import prepare
from flux.job.event import MAIN_EVENTS
from flux_common.constants import FLUX_JOB_URGENCY_DEFAULT

__all__ = ["FluxExecutor", "FluxExecutorFuture"]

_numbers = itertools.count()
_unfinished: "weakref.WeakSet[ExecutorThread]" = weakref.WeakSet()


def _close(threads: list[ExecutorThread], cancel_futures: bool = False) -> None:
    for thread in threads:
        thread.close(cancel_futures)


@atexit.register
def _finish_at_exit() -> None:
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        return
    # In a forked child the threads are not alive, and their locks may be held for ever.
    threads = [thread for thread in list(_unfinished) if thread.is_alive()]
    _close(threads)
    for thread in threads:
        thread.join()


class FluxExecutor:
    """Submits jobs and follows them in the background. Threads may share it.

    Each of its ``threads`` has a handle, made with ``handle_args`` and ``handle_kwargs``, and runs
    the callbacks of its own jobs. One is enough unless callbacks block. Nothing is polled, so
    ``poll_interval`` has no effect.

    A program waits at its exit for the jobs of its executors, unless Ctrl-C has ended it. If the
    broker is lost, every future raises ``OSError``, and ``submit`` raises ``BrokenExecutor``.
    """

    EVENTS = MAIN_EVENTS

    def __init__(
        self,
        threads: int = 1,
        thread_name_prefix: str = "",
        poll_interval: float = 0.1,
        handle_args: Sequence[Any] = (),
        handle_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if threads < 1:
            raise ValueError("an executor needs at least one thread")
        prefix = thread_name_prefix or f"FluxExecutor-{next(_numbers)}"
        handles = [Flux(*handle_args, **(handle_kwargs or {})) for _ in range(threads)]
        self._threads = [ExecutorThread(one, f"{prefix}-{n}") for n, one in enumerate(handles)]
        self._turns = itertools.cycle(self._threads)
        for thread in self._threads:
            thread.start()
            _unfinished.add(thread)
        weakref.finalize(self, _close, self._threads).atexit = False

    def submit(
        self,
        jobspec: Any,
        urgency: int = FLUX_JOB_URGENCY_DEFAULT,
        waitable: bool = False,
        debug: bool = False,
        pre_signed: bool = False,
        novalidate: bool = False,
    ) -> FluxExecutorFuture:
        """Submit the jobspec as it is now. If it is refused, the future raises the reason."""
        try:
            submission = prepare(jobspec, urgency, waitable, debug, pre_signed, novalidate)
        except OSError as error:
            return next(self._turns).add(error)
        return next(self._turns).add(submission)

    def attach(self, jobid: int | str) -> FluxExecutorFuture:
        """The future of a job that exists already. It gets all the job's events."""
        try:
            parsed = JobID(jobid)
        except ValueError as error:
            return next(self._turns).add(error)
        return next(self._turns).add(parsed)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more jobs. ``wait`` lasts until all are inactive and their callbacks have run.

        ``cancel_futures`` cancels those that have not been sent.
        """
        _close(self._threads, cancel_futures)
        if wait and threading.current_thread() not in self._threads:
            try:
                for thread in self._threads:
                    thread.join()
            except KeyboardInterrupt:
                self._abandon()
                raise

    def __enter__(self) -> "FluxExecutor":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._abandon()
        else:
            self.shutdown()

    def _abandon(self) -> None:
        """One Ctrl-C is enough: nothing more is sent, and nothing waits for what was."""
        _close(self._threads, cancel_futures=True)
        _unfinished.difference_update(self._threads)
