"""A stream of short, silent jobs, in which some work is put off because it is seldom needed.

A task that exits without a word never needs its streams watched, and a directory that the next
job takes never needs putting aside. On a node that is in no rush, nothing waits.
"""

import time
from collections import deque
from collections.abc import Callable

_SECONDS = 0.02


class Rush:
    def __init__(self) -> None:
        self._until = 0.0
        self._put_off: deque[tuple[float, Callable[[], None]]] = deque()

    def note_exit(self, silent: bool) -> None:
        self._until = time.monotonic() + _SECONDS if silent else 0.0

    def put_off(self, work: Callable[[], None]) -> bool:
        """False if we are in no rush, and the caller should do it now."""
        if (now := time.monotonic()) < self._until:
            self._put_off.append((now + _SECONDS, work))
            return True
        return False

    def catch_up(self, now: float) -> float | None:
        """Do what is due. Returns how long the next may wait."""
        waiting = self._put_off
        while waiting and waiting[0][0] <= now:
            waiting.popleft()[1]()
        # With some slack, so that a busy loop never wakes only for this.
        return waiting[0][0] + _SECONDS - now if waiting else None
