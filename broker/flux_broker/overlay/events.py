"""Events, in the one order that rank 0 gives them.

Publishers wait for the slowest broker. Rank 0 marks an event now and then, and each broker tells
its parent when all of its subtree has a marked one. What came after that is rank 0's backlog.

An event's number begins with the *epoch*, which counts the leaders that a served instance has had.
So numbers only rise, though each leader counts anew.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

from flux_broker.router import CONGESTED, Port
from flux_common.protocol.wire import EVENT, Message

_HISTORY_BYTES = 16 << 20
_MARKED = 1
_BYTES_PER_MARK = 256 << 10
# Each event counts as this many bytes more, since small ones take time too.
_EVENT_COST = 256
_EPOCH_SHIFT = 40


def epoch_of(number: int) -> int:
    return number >> _EPOCH_SHIFT


def before_first_event(epoch: int) -> int:
    return epoch << _EPOCH_SHIFT


class Events(Port):
    """Passes each event on once, and remembers the latest for brokers that reattach.

    Only a broker with grandchildren can be asked to adopt, so only those keep a history.
    """

    def __init__(self, keep_history: bool, pass_on: Callable[[Message, bytes], None]) -> None:
        super().__init__()
        self.latest = 0
        self.latest_marked = 0
        #: On rank 0: each mark that some broker has yet to reach, and the bytes that led up to it.
        self._marks: deque[tuple[int, int]] = deque()
        self._marked_bytes = 0
        self._unmarked_bytes = 0
        self._keep_history = keep_history
        self._pass_on = pass_on
        self._history: deque[bytes] = deque()
        self._history_bytes = 0

    def publish(self, topic: str, payload: Any) -> int:
        """On rank 0: number a new event, and send it on its way."""
        event = Message(EVENT, topic, payload, self.latest + 1)
        frame = event.encode()
        self._unmarked_bytes += len(frame) + _EVENT_COST
        if self._unmarked_bytes >= _BYTES_PER_MARK:
            event.flags = _MARKED
            frame = event.encode()
            self._marks.append((event.tag, self._unmarked_bytes))
            self._marked_bytes += self._unmarked_bytes
            self._unmarked_bytes = 0
            self._note_marks()
        self._accept(event, frame)
        return self.latest

    def taken_by_all(self, number: int) -> None:
        """On rank 0: every broker has the events up to this one."""
        while self._marks and self._marks[0][0] <= number:
            self._marked_bytes -= self._marks.popleft()[1]
        self._note_marks()

    def _note_marks(self) -> None:
        # The backlog is capped, so that clients wait for it and links do not. The news that
        # relieves it comes through the links.
        self.note_backlog(min(self._marked_bytes, CONGESTED + 1))

    def skip_to(self, number: int) -> None:
        """Go on from this event, since those before it were numbered by an earlier leader."""
        self.latest = max(self.latest, number)
        self._history.clear()
        self._history_bytes = 0

    def receive(self, event: Message) -> None:
        if event.tag == self.latest + 1:
            self._accept(event, event.encode())

    def _accept(self, event: Message, frame: bytes) -> None:
        self.latest = event.tag
        if event.flags & _MARKED:
            self.latest_marked = event.tag
        if self._keep_history:
            self._history.append(frame)
            self._history_bytes += len(frame)
            while self._history_bytes > _HISTORY_BYTES:
                self._history_bytes -= len(self._history.popleft())
        self._pass_on(event, frame)

    def since(self, seen: int) -> list[bytes] | None:
        """The frames of the events after ``seen``, or None when some are no longer held."""
        if seen >= self.latest or epoch_of(seen) != epoch_of(self.latest):
            return []
        first = len(self._history) - (self.latest - seen)
        return list(self._history)[first:] if first >= 0 else None
