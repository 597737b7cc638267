"""The result of something that was asked of the instance, or a stream of results.

A future holds a queue of results. An error is the last of them, except for a timeout of ``then``.
A future owns no descriptor, and need not be freed.
"""

import errno
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Generic, TypeVar

from flux.core._handle_type import Handle
from flux_common.errors import describe, plain

F = TypeVar("F", bound="Future")


class Future(Generic[Handle]):
    """``get`` waits for the present result, and ``reset`` moves on to the next of a stream."""

    # Most futures never change these, so they are defaults of the class and cost nothing to set up.
    _callback: Callable[[], object] | None = None
    _called_back = False
    _timeout = -1.0
    _timed_out: OSError | None = None
    _cancel_timer: Callable[[], None] | None = None
    #: True once no more results can come.
    _ended = False
    #: A future that is built on this one is told of new results here. It must run no user's code.
    _on_results: Callable[[], None] | None = None

    def __init__(self, flux_handle: Handle) -> None:
        self._handle = flux_handle
        self._results: deque[Any] = deque()

    def get_flux(self) -> Handle:
        return self._handle

    def get_reactor(self) -> object:
        return self._handle._reactor

    def __enter__(self: F) -> F:
        return self

    def __exit__(self, *_: object) -> None:
        """There is nothing to free."""

    def is_ready(self) -> bool:
        """Whether ``get`` would not have to wait."""
        if not self._results:
            self._handle._connection.exchange()
        return bool(self._results)

    def wait_for(self: F, timeout: float = -1.0) -> F:
        """Wait until there is a result. Raises ``TimeoutError`` if ``timeout`` seconds pass."""
        if not self._results:
            if not self._handle._connection.wait(lambda: self._results or self._ended, timeout):
                raise plain(errno.ETIMEDOUT)
            if not self._results:
                raise OSError(errno.ENODATA, "the future was reset, and has no more results")
        return self

    def get(self) -> Any:
        """Wait for the present result, and return it or raise it."""
        result = self.wait_for()._results[0]
        if isinstance(result, Exception):
            raise result.with_traceback(None)
        return result

    def error_string(self) -> str | None:
        """The sentence of the error that ``get`` would raise now."""
        failed = self._results and isinstance(self._results[0], Exception)
        return describe(self._results[0]) if failed else None

    def reset(self) -> None:
        """Drop the present result. An error stays, since nothing can follow it."""
        results = self._results
        if results and (not isinstance(results[0], Exception) or results[0] is self._timed_out):
            results.popleft()
            self._called_back = False
            self._notify()

    def then(
        self: F, callback: Callable[..., object], *args: Any, timeout: float = -1.0, **kwargs: Any
    ) -> F:
        """Have the reactor call ``callback(future, *args, **kwargs)`` for each result.

        If ``timeout`` seconds pass with none, the result is a ``TimeoutError``.
        """
        if not callable(callback):
            raise ValueError("the callback must be callable")
        self._callback = partial(callback, self, *args, **kwargs)
        self._timeout = timeout
        self._notify()
        return self

    def stop(self) -> None:
        """Forget the callback of ``then``."""
        self._callback = None
        self._handle._reactor.active.discard(self)
        self._stop_timer()

    def cancel(self, stop: bool = False) -> None:
        """End a stream, or a request that is waiting. With ``stop``, call back no more."""
        if stop:
            self.stop()

    def fulfill_error(self, errnum: int = errno.ENOENT, errstr: str | None = None) -> None:
        self._fulfill(OSError(errnum, errstr or os.strerror(errnum)))

    def _fulfill(self, *results: Any) -> None:
        self._results.extend(results)
        self._notify()
        if self._on_results and results:
            self._on_results()

    def _notify(self) -> None:
        if not self._callback or self._called_back or (self._ended and not self._results):
            return
        reactor = self._handle._reactor
        reactor.active.add(self)
        if self._results:
            self._called_back = True
            self._stop_timer()
            reactor.soon(self._call_back)
        elif self._timeout >= 0 and not self._cancel_timer:
            self._cancel_timer = reactor.after(self._timeout, self._time_out)

    def _stop_timer(self) -> None:
        if self._cancel_timer:
            self._cancel_timer()
            self._cancel_timer = None

    def _time_out(self) -> None:
        self._cancel_timer = None
        self._timed_out = plain(errno.ETIMEDOUT)
        self._fulfill(self._timed_out)

    def _call_back(self) -> None:
        if self._called_back:
            self._handle._reactor.active.discard(self)
        if self._callback and self._results:
            self._callback()

    def _next(self, autoreset: bool = True) -> Any:
        """Take the next result of a stream. None at its end."""
        try:
            result = Future.get(self)
        except OSError as error:
            if error.errno == errno.ENODATA:
                return None
            raise
        if autoreset:
            self.reset()
        return result

    def _stream(self) -> Iterator[Any]:
        try:
            yield from iter(self._next, None)
        finally:
            self.cancel()


class WaitAllFuture(Future[Handle]):
    """Ready when all of its children are. Their errors stay with them."""

    def __init__(self, children: Iterable[Future[Handle]] | None = None) -> None:
        self.children: list[Future[Handle]] = []
        self._waiting: set[Future] = set()
        self._results = deque([None])
        for child in children or ():
            self.push(child)

    def push(self, child: Future[Handle], name: str | None = None) -> None:
        if self.children and child._handle is not self._handle:
            raise ValueError("the children of a WaitAllFuture must share one handle")
        self._handle = child._handle
        self.children.append(child)
        if not child._results:
            self._waiting.add(child)
            child._on_results = partial(self._child_ready, child, child._on_results)
            self.reset()

    def _child_ready(self, child: Future, told_before: Callable[[], None] | None) -> None:
        child._on_results = told_before
        if told_before:
            told_before()
        self._waiting.discard(child)
        if not (self._waiting or self._results):
            self._fulfill(None)
