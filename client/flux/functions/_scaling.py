"""Decides how many worker jobs to submit, and when to give up on them. It does no I/O.

It never asks how large the instance is. While calls wait, it keeps some worker jobs waiting too,
and the instance's scheduler starts them wherever cores come free or nodes join. The number of those
doubles as they start. They also tell ``flux provision`` that more nodes are wanted.
"""

import math

#: So many jobs may wait for resources even if no worker runs.
_LEAST_PENDING = 8
_MOST_PENDING = 1024
#: Calls fail once workers have failed to start this many times in a row.
_ROUNDS = 3
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 30.0


class Scaling:
    def __init__(self, max_workers: int | None) -> None:
        self.max_workers = max_workers
        #: Jobs that are submitted together fail together, and so count as one *round*.
        self.round = 0
        #: Why the last worker failed to start, unless one has started since.
        self.trouble: str | None = None
        self.paused_until = 0.0
        self._failures = 0

    def to_submit(self, waiting: int, pending: int, starting: int, ready: int, now: float) -> int:
        """A job is *pending* until its process greets us, and then *starting* until it is ready."""
        if now < self.paused_until:
            return 0
        running = starting + ready
        window = 1 if self._failures else min(max(_LEAST_PENDING, running), _MOST_PENDING)
        allowed = (self.max_workers or math.inf) - running
        return max(0, int(min(waiting - starting, window, allowed)) - pending)

    def started(self) -> None:
        self._failures, self.trouble, self.paused_until = 0, None, 0.0

    def failed(self, round: int, why: str, now: float) -> None:
        self.trouble = why
        if round == self.round:
            self.round += 1
            self._failures += 1
            pause = _FIRST_PAUSE * 2 ** min(self._failures - 1, 16)
            self.paused_until = now + min(pause, _LONGEST_PAUSE)

    def give_up(self, running: int) -> str | None:
        """The reason to fail the waiting calls, if there is one. Later calls get a new chance."""
        if running or self._failures < _ROUNDS:
            return None
        why = self.trouble
        self.started()
        self.round += 1
        return why
