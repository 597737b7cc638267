"""Numbering that makes a lossy path deliver everything once and in order (go-back-N)."""

from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")

# An acknowledgement is added to whatever we send. It is sent alone only after this much has come.
# A sender's window must be larger, or it would wait for an acknowledgement that is never due.
_ACK_AFTER_BATCHES = 64
_ACK_AFTER_BYTES = 128 << 10


class Sequence(Generic[T]):
    """One end of a two-way path: numbers what it sends, and keeps it until acknowledged."""

    def __init__(self) -> None:
        self.sent = 0
        self.received = 0
        self.held_bytes = 0
        self._held: deque[tuple[int, T, int]] = deque()
        self._acknowledged = 0
        self._unacknowledged_bytes = 0

    def number(self, batch: T, size: int) -> int:
        self.sent += 1
        self._held.append((self.sent, batch, size))
        self.held_bytes += size
        return self.sent

    def release(self, acknowledged: int) -> None:
        held = self._held
        while held and held[0][0] <= acknowledged:
            self.held_bytes -= held.popleft()[2]

    def held(self) -> list[tuple[int, T]]:
        return [(number, batch) for number, batch, _ in self._held]

    def accept(self, number: int, size: int) -> bool:
        """Whether this is the next batch. Any other is a repeat, or comes after a gap."""
        if number != self.received + 1:
            return False
        self.received = number
        self._unacknowledged_bytes += size
        return True

    @property
    def ack_due(self) -> bool:
        return (
            self.received - self._acknowledged >= _ACK_AFTER_BATCHES
            or self._unacknowledged_bytes >= _ACK_AFTER_BYTES
        )

    def acknowledge(self) -> int:
        """The acknowledgement to put on something that is about to be sent."""
        self._acknowledged, self._unacknowledged_bytes = self.received, 0
        return self.received
