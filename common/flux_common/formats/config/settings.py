"""The ``exec`` and ``job-manager`` tables of the configuration."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from flux_common.formats.fields import Fields
from flux_common.formats.units import parse_fsd

_MAX_END_SECONDS = 600.0
_LAST_REPORT_SECONDS = 3.5


class KillTimeouts(NamedTuple):
    #: Seconds from the first signal to SIGKILL.
    kill: float
    #: Seconds from SIGKILL until a task that is still there is given up.
    give_up: float

    @property
    def longest_end(self) -> float:
        """How long the end of an instance waits for tasks, and then for their last reports.

        Tasks that a batch system has signalled get ``kill`` before our signal, and again after it.
        """
        return min(2 * self.kill, _MAX_END_SECONDS) + _LAST_REPORT_SECONDS


def kill_timeouts(config: Mapping[str, Any]) -> KillTimeouts:
    table = Fields(dict(config), "").within("exec")
    table.only("kill-timeout", "max-kill-timeout")
    return KillTimeouts(
        _seconds(table, "kill-timeout", "5s"), _seconds(table, "max-kill-timeout", "2m")
    )


def purge_limits(config: Mapping[str, Any]) -> tuple[float, float]:
    """The greatest age, and the greatest number, of the inactive jobs that are kept."""
    table = Fields(dict(config), "").within("job-manager")
    table.only("inactive-age-limit", "inactive-num-limit")
    number = table.get("inactive-num-limit", int, -1)
    if number < 0 and "inactive-num-limit" in table.table:
        raise table.bad("inactive-num-limit", "cannot be negative")
    return _seconds(table, "inactive-age-limit", "inf"), math.inf if number < 0 else number


def _seconds(table: Fields, key: str, default: str) -> float:
    """Unlike in a jobspec, zero is no time at all."""
    value = table.table.get(key, default)
    try:
        return parse_fsd(str(value))
    except ValueError:
        raise table.bad(key, f"is {value!r}, which is not a duration") from None
