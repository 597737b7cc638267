"""Events, in the one order that rank 0 gives them."""

from collections import deque
from collections.abc import Callable
from typing import Any

from flux._wire import EVENT, Message

_HISTORY_BYTES = 16 << 20


class Events:
    """Passes each event on once, and remembers the latest for brokers that reattach.

    Only a broker with grandchildren can be asked to adopt, so only those keep a history.
    """

    def __init__(self, keep_history: bool, pass_on: Callable[[Message, bytes], None]) -> None:
        self.latest = 0
        self._keep_history = keep_history
        self._pass_on = pass_on
        self._history: deque[bytes] = deque()
        self._history_bytes = 0

    def publish(self, topic: str, payload: Any) -> int:
        """On rank 0: number a new event, and send it on its way."""
        self.receive(Message(EVENT, topic, payload, self.latest + 1))
        return self.latest

    def receive(self, event: Message) -> None:
        if event.tag != self.latest + 1:
            return
        frame = event.encode()
        self.latest = event.tag
        if self._keep_history:
            self._history.append(frame)
            self._history_bytes += len(frame)
            while self._history_bytes > _HISTORY_BYTES:
                self._history_bytes -= len(self._history.popleft())
        self._pass_on(event, frame)

    def since(self, seen: int) -> list[bytes] | None:
        """The frames of the events after ``seen``, or None when some are no longer held."""
        first = len(self._history) - (self.latest - seen)
        return list(self._history)[first:] if first >= 0 else None
