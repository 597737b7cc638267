"""The events and requests that reach a handle, until a watcher or ``recv`` takes them."""

import errno
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from flux import _wire
from flux._errors import describe
from flux._session import Session
from flux.core._reactor import Reactor
from flux.message import Message

if TYPE_CHECKING:
    from flux.core.watchers import MessageWatcher


class Mailbox:
    session: Session
    reactor: Reactor

    def __init__(self) -> None:
        self.watchers: list[MessageWatcher] = []
        self._messages: deque[Message] = deque()
        self.unanswered: dict[int, Message] = {}
        self._due = False

    def put(self, received: _wire.Message) -> None:
        if received.kind == _wire.CONTROL:
            if received.topic == "cancel" and (request := self.unanswered.get(received.tag)):
                request.canceled = True
                ending = errno.ENODATA if request.streaming else errno.ECANCELED
                self.refuse(request, ending, "the request was canceled")
            return
        message = Message._received(received)
        if message._tag:
            self.unanswered[message._tag] = message
        self._messages.append(message)
        if self.watchers or received.kind == _wire.REQUEST:
            self.schedule()

    def take(self, wanted: Callable[[Message], bool]) -> Message | None:
        for position, message in enumerate(self._messages):
            if wanted(message):
                del self._messages[position]
                return message
        return None

    def holds(self, wanted: Callable[[Message], bool]) -> bool:
        return any(map(wanted, self._messages))

    def answer(self, request: Message, payload: Any) -> None:
        """Whatever follows the last answer is ignored."""
        if request._tag in self.unanswered:
            self.session.send(_wire.Message(_wire.RESPONSE, "", payload, request._tag))
            if not request.streaming:
                self.unanswered.pop(request._tag, None)

    def refuse(self, request: Message, errnum: int, sentence: str) -> None:
        if self.unanswered.pop(request._tag, None) and not self.session.error:
            self.session.send(_wire.error_response(request._tag, errnum, sentence))

    def schedule(self) -> None:
        if self._messages and not self._due:
            self._due = True
            self.reactor.soon(self._dispatch)

    def _dispatch(self) -> None:
        self._due = False
        # While nothing watches for events, they are kept for `event_recv`.
        watched = any(watcher.type_mask & _wire.EVENT for watcher in self.watchers)
        if not (message := self.take(lambda some: watched or some.type == _wire.REQUEST)):
            return
        self.schedule()
        watchers = [watcher for watcher in self.watchers if watcher.matches(message)]
        if message.type == _wire.EVENT:
            for watcher in watchers:
                watcher.deliver(message)
        elif not watchers:
            self.refuse(message, errno.ENOSYS, f"Unknown service method '{message.topic}'")
        else:
            # The latest watcher of just that topic, or else the latest of any that match.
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
