"""The events and requests that reach a handle, until a watcher or ``recv`` takes them.

A handle must keep reading while it waits for a response, so all other messages pile up here. When
there are too many, requests get an error. An event cannot get one, so it ends the connection
instead: the program must never miss an event without knowing.
"""

import errno
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from flux.core._connection import Connection
from flux.core._reactor import Reactor
from flux.core._session import too_much_unread
from flux.message import Message
from flux_common.errors import describe
from flux_common.protocol import wire

# With more bytes of requests than this, the reactor stops reading, which makes their senders wait.
_BUSY_BYTES = 1 << 20
_REFUSING_BYTES = wire.MAX_BACKLOG * 3 // 4


class _Watcher(Protocol):
    type_mask: int
    topic_glob: str

    def matches(self, message: Message) -> bool: ...

    def deliver(self, message: Message) -> None: ...


class Mailbox:
    connection: Connection
    reactor: Reactor

    def __init__(self) -> None:
        self.watchers: list[_Watcher] = []
        self._messages: deque[Message] = deque()
        self.unanswered: dict[int, Message] = {}
        self._dispatch_scheduled = False
        self._bytes = 0
        self._request_bytes = 0

    def put(self, received: wire.Message, size: int) -> None:
        if received.kind == wire.CONTROL:
            if received.topic == "cancel" and (request := self.unanswered.get(received.tag)):
                request.canceled = True
                ending = errno.ENODATA if request.streaming else errno.ECANCELED
                self.refuse(request, ending, "the request was canceled")
            return
        message = Message._received(received, size)
        if message._tag:
            self.unanswered[message._tag] = message
            if self._bytes > _REFUSING_BYTES:
                sentence = f"the service of {message.topic} has over {_REFUSING_BYTES >> 20} MiB"
                self.refuse(message, errno.ENOBUFS, f"{sentence} of messages left unread")
                return
        elif self._bytes > wire.MAX_BACKLOG:
            self.connection.session.fail(too_much_unread("events and requests for this handle"))
            return
        self._messages.append(message)
        self._count(message, size)
        if self.watchers or received.kind == wire.REQUEST:
            self.schedule()

    def take(self, wanted: Callable[[Message], bool]) -> Message | None:
        for position, message in enumerate(self._messages):
            if wanted(message):
                del self._messages[position]
                self._count(message, -message._size)
                return message
        return None

    def _count(self, message: Message, size: int) -> None:
        self._bytes += size
        if message.type == wire.REQUEST:
            self._request_bytes += size
            self.connection.busy = self._request_bytes > _BUSY_BYTES

    def holds(self, wanted: Callable[[Message], bool]) -> bool:
        return any(map(wanted, self._messages))

    def answer(self, request: Message, payload: Any) -> None:
        """Respond to a request, unless it has had its last response already."""
        if request._tag in self.unanswered:
            self.connection.session.send(wire.Message(wire.RESPONSE, "", payload, request._tag))
            if not request.streaming:
                self.unanswered.pop(request._tag, None)

    def refuse(self, request: Message, errnum: int, sentence: str) -> None:
        if self.unanswered.pop(request._tag, None) and not self.connection.session.error:
            self.connection.session.send(wire.error_response(request._tag, errnum, sentence))

    def schedule(self) -> None:
        if self._messages and not self._dispatch_scheduled:
            self._dispatch_scheduled = True
            self.reactor.soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatch_scheduled = False
        # While nothing watches for events, they are kept for `event_recv`.
        watched = any(watcher.type_mask & wire.EVENT for watcher in self.watchers)
        if not (message := self.take(lambda some: watched or some.type == wire.REQUEST)):
            return
        self.schedule()
        watchers = [watcher for watcher in self.watchers if watcher.matches(message)]
        if message.type == wire.EVENT:
            for watcher in watchers:
                watcher.deliver(message)
        elif not watchers:
            self.refuse(message, errno.ENOSYS, f"Unknown service method '{message.topic}'")
        else:
            # The newest watcher of exactly this topic gets it, or else the newest that matches.
            exact = [watcher for watcher in watchers if watcher.topic_glob == message.topic]
            try:
                (exact or watchers)[-1].deliver(message)
            except BaseException as error:
                self.refuse_with(message, error)
                raise

    def refuse_with(self, request: Message, error: BaseException) -> None:
        if isinstance(error, OSError) and error.errno:
            self.refuse(request, error.errno, describe(error))
        else:
            self.refuse(request, errno.EPROTO, f"{request.topic} failed: {error!r}")
