"""Handlers, and the requests that they get.

``@request``: returns the reply, or is a coroutine that does, or returns ``LATER`` and keeps the
request to answer it itself.

``@stream``: an async generator, which is paused while the caller has no credit and closed when
the caller cancels or goes away. Or a plain function that keeps the request and pushes to it
without regard to credit, for streams that are bounded in some other way.

``@event``: gets the payload of each event whose topic starts with the prefix.

An ``OSError`` from a handler is the error reply. *Credit* is the number of items that a stream may
still send before its caller has to ask for more.
"""

import asyncio
import errno
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, overload

from flux_common.errors import describe, plain
from flux_common.protocol.wire import RESPONSE, STREAM_WINDOW, STREAMING, Message, error_response

T = TypeVar("T")
D = TypeVar("D")
F = TypeVar("F", bound=Callable[..., Any])

LATER: Any = object()
_REQUIRED: Any = object()


def _marker(kind: str, topic: str) -> Callable[[F], F]:
    def mark(method: F) -> F:
        method.__dict__["handles"] = (kind, topic)
        return method

    return mark


request = partial(_marker, "request")
stream = partial(_marker, "stream")
event = partial(_marker, "event")


class Request:
    """A request that a module owes an answer. Whatever follows the last answer is ignored."""

    __slots__ = (
        "_credit",
        "_emit",
        "_open",
        "_resume",
        "_tag",
        "on_cancel",
        "payload",
        "streaming",
    )

    def __init__(
        self, message: Message, emit: Callable[[Message], None], open_: dict[int, "Request"]
    ) -> None:
        self.payload: Any = message.payload
        self.streaming = bool(message.flags & STREAMING)
        #: Set by a handler that waits, to hear that the caller has cancelled or gone away.
        #: A plain request without it runs to its end, so that fire-and-forget works.
        self.on_cancel: Callable[[], object] | None = None
        self._tag = message.tag
        self._emit = emit
        self._open = open_
        self._credit = STREAM_WINDOW
        self._resume: asyncio.Future[None] | None = None
        if message.tag:
            open_[message.tag] = self

    @overload
    def get(self, name: str, kind: type[T]) -> T: ...

    @overload
    def get(self, name: str, kind: type[T], default: D) -> T | D: ...

    def get(self, name: str, kind: type[Any], default: Any = _REQUIRED) -> Any:
        """A field of the payload, which must be of the given type."""
        value = self.payload.get(name) if isinstance(self.payload, dict) else None
        if value is None and default is not _REQUIRED:
            return default
        if isinstance(value, kind):
            return value
        if kind is float and isinstance(value, int) and value.bit_length() <= 64:
            return float(value)
        raise OSError(errno.EPROTO, f"the request needs {name!r}, of type {kind.__name__}")

    def reply(self, payload: Any = None) -> None:
        """Answer a plain request, or send one more item of a stream."""
        if self._tag in self._open:
            self._credit -= 1
            if not self.streaming:
                del self._open[self._tag]
            self._emit(Message(RESPONSE, "", payload, self._tag))

    def fail(self, error: OSError) -> None:
        if self._open.pop(self._tag, None):
            self.on_cancel = None
            self._emit(error_response(self._tag, error.errno or errno.EIO, describe(error)))

    def end(self) -> None:
        """End a stream well."""
        self.fail(plain(errno.ENODATA))

    @property
    def out_of_credit(self) -> bool:
        """Whether the next item should wait. None need wait for a caller that has gone."""
        return self._credit <= 0 and self._tag in self._open

    async def wait_for_credit(self) -> None:
        while self._credit <= 0:
            self._resume = asyncio.get_running_loop().create_future()
            await self._resume

    def grant(self, credit: int) -> None:
        self._credit += credit
        if self._resume and not self._resume.done():
            self._resume.set_result(None)

    def cancel(self) -> None:
        on_cancel = self.on_cancel
        if self.streaming:
            self.end()
        elif on_cancel:
            self.fail(OSError(errno.ECANCELED, "the request was canceled"))
        if on_cancel:
            on_cancel()
