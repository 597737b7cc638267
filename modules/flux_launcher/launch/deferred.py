"""Work that is put off during a stream of short, silent jobs, because it is then seldom needed.

A task that exits without a word never needs its streams watched, and a temporary directory that
the next job takes never needs putting aside. At any other time, nothing is put off.
"""

from collections import deque

from flux_launcher.seam import Callback, Clock

_SECONDS = 0.02


class DeferredWork:
    def __init__(self, clock: Clock) -> None:
        self._monotonic = clock.monotonic
        self._deferring_until = 0.0
        self._waiting: deque[tuple[float, Callback]] = deque()

    def note_short_job(self, silent: bool) -> None:
        self._deferring_until = self._monotonic() + _SECONDS if silent else 0.0

    def now_or_later(self, work: Callback) -> None:
        if (now := self._monotonic()) < self._deferring_until:
            self._waiting.append((now + _SECONDS, work))
        else:
            work()

    def catch_up(self, now: float) -> float | None:
        """Do what is due, and return how long the rest may wait."""
        waiting = self._waiting
        while waiting and waiting[0][0] <= now:
            waiting.popleft()[1]()
        # There is some slack in this, so that a busy loop never wakes only for deferred work.
        return waiting[0][0] + _SECONDS - now if waiting else None
