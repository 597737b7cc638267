"""Whether a run ended by itself, or because the allocation is ending.

A batch system ends an allocation by sending SIGTERM to every process, in no order. So tasks may die
of it before rank 0 has heard. A run whose end could be such a death is *in doubt* for a moment: its
result is held back, and so are its resources, so that no other job starts on the way down. If news
of the end comes in that moment, the run counts as interrupted.
"""

import signal
from dataclasses import dataclass

from flux_common.formats.exit_status import SIGNAL_BASE
from flux_common.protocol.execution import SIGTERM_SPREAD_SECONDS, Setback

# A handler of SIGTERM may exit with any code. A failure is doubted for as long as its run lasted,
# up to this, so that short jobs stay short.
_MAX_AFTER_FAILURE = 1.0
# It may even exit with 0, as does a script whose program got the signal first. Most successes are
# true ones, so one is doubted only for this part of its run's time, between these bounds.
_SHARE_AFTER_SUCCESS = 0.02
_MIN_AFTER_SUCCESS, _MAX_AFTER_SUCCESS = 0.005, 0.5


@dataclass(slots=True)
class Doubt:
    #: Whether the instance has a state directory. Without one, little can be saved by waiting.
    has_statedir: bool
    may_run_again: bool
    #: Why the run is being ended from outside, once rank 0 knows that it is.
    interruption: Setback | None = None
    #: Whether a launcher got SIGTERM while tasks ran.
    signalled: bool = False
    #: Whether our own order to terminate found tasks still running.
    cut_short: bool = False
    was_in_doubt: bool = False

    def begin(self, exit_code: int, run_seconds: float) -> float:
        """Returns how long to wait for news that the allocation's end caused this exit code."""
        seconds = 0.0 if self.interruption else self._seconds(exit_code, run_seconds)
        self.was_in_doubt |= seconds > 0
        return seconds

    def _seconds(self, exit_code: int, run_seconds: float) -> float:
        if self.signalled or (self.has_statedir and exit_code == SIGNAL_BASE + signal.SIGTERM):
            return SIGTERM_SPREAD_SECONDS
        if not self.has_statedir:
            return 0.0
        if exit_code:
            return min(run_seconds, _MAX_AFTER_FAILURE)
        seconds = min(run_seconds * _SHARE_AFTER_SUCCESS, _MAX_AFTER_SUCCESS)
        return seconds if self.may_run_again and seconds >= _MIN_AFTER_SUCCESS else 0.0

    def verdict(self, exit_code: int) -> Setback | None:
        """The interruption, unless the tasks had succeeded before it could reach them."""
        reached = exit_code or self.was_in_doubt or self.signalled or self.cut_short
        return self.interruption if reached else None
