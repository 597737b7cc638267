"""Gives out job ids (RFC 19): 40 bits of milliseconds, 14 of generator, and 10 of sequence."""

from collections.abc import Callable

_TIME_SHIFT = 24
_SEQUENCES = 1 << 10


class Ids:
    """Time goes on from the last id of the state directory, so ids rise across restarts."""

    def __init__(self, clock: Callable[[], float], last: int) -> None:
        self._clock = clock
        self._milliseconds = (last >> _TIME_SHIFT) + 1
        self._epoch = clock() - self._milliseconds / 1000
        self._sequence = 0

    def next(self) -> int:
        now = int((self._clock() - self._epoch) * 1000)
        if now > self._milliseconds or self._sequence == _SEQUENCES:
            self._milliseconds, self._sequence = max(now, self._milliseconds + 1), 0
        self._sequence += 1
        return self._milliseconds << _TIME_SHIFT | self._sequence - 1
