"""The result of something that was asked of the instance, or a stream of results."""

import errno
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from flux._errors import plain

if TYPE_CHECKING:
    from flux.core.handle import Flux

F = TypeVar("F", bound="Future")


class Future:
    """``get`` waits for the present result, and ``reset`` moves on to the next of a stream."""

    def __init__(self, flux_handle: "Flux") -> None:
        self._handle = flux_handle
        self._results: deque[Any] = deque()
        self._callback: Callable[[], None] | None = None
        self._called_back = False

    def get_flux(self) -> "Flux":
        return self._handle

    def is_ready(self) -> bool:
        return bool(self._results)

    def wait_for(self: F, timeout: float = -1.0) -> F:
        """Wait until there is a result. Raises ``TimeoutError`` if ``timeout`` seconds pass."""
        deadline = time.monotonic() + timeout
        while not self._results:
            self._handle._connection.read(None if timeout < 0 else deadline - time.monotonic())
            if not self._results and timeout >= 0 and time.monotonic() >= deadline:
                raise plain(errno.ETIMEDOUT)
        return self

    def get(self) -> Any:
        result = self.wait_for()._results[0]
        if isinstance(result, OSError):
            raise result.with_traceback(None)
        return result

    def reset(self) -> None:
        """Drop the present result. An error stays, since nothing can follow it."""
        if self._results and not isinstance(self._results[0], OSError):
            self._results.popleft()
            self._called_back = False
            self._notify()

    def then(self: F, callback: Callable[..., object], *args: Any, **kwargs: Any) -> F:
        """Have the reactor call ``callback(future, *args, **kwargs)`` for each result."""
        self._callback = partial(callback, self, *args, **kwargs)  # type: ignore[assignment]
        self._notify()
        return self

    def _fulfill(self, *results: Any) -> None:
        self._results.extend(results)
        self._notify()

    def _notify(self) -> None:
        if self._callback and not self._called_back:
            self._handle._reactor.active.add(self)
            if self._results:
                self._called_back = True
                self._handle._reactor.soon(self._call_back)

    def _call_back(self) -> None:
        self._handle._reactor.active.discard(self)
        if self._callback:
            self._callback()
