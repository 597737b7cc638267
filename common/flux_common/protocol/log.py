"""Entries of a broker's log."""

import re
import time
from typing import NamedTuple

LEVEL_NAMES = ("emerg", "alert", "crit", "err", "warning", "notice", "info", "debug")


class Entry(NamedTuple):
    time: float
    rank: int
    source: str
    level: int
    text: str

    @property
    def origin(self) -> str:
        return f"{self.source}.{LEVEL_NAMES[self.level]}[{self.rank}]"


def format_entry(entry: Entry) -> str:
    seconds = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(entry.time))
    line = f"{seconds}.{int(entry.time % 1 * 1e6):06}Z {entry.origin}: {entry.text}"
    # A broker's standard error is often a terminal, and anyone can write to the log.
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], line)
