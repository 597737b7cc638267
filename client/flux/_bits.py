"""Integers as bit sets of ranks, cores or GPUs."""

import re

from flux.idset import IDset

MAX_BIT = 1 << 20
_RUN = re.compile("1+")


def _runs(bits: int) -> list[tuple[int, int]]:
    return [run.span() for run in _RUN.finditer(f"{bits:b}"[::-1])]


def members(bits: int) -> list[int]:
    return [member for start, stop in _runs(bits) for member in range(start, stop)]


def to_idset(bits: int) -> str:
    return ",".join(str(a) if b == a + 1 else f"{a}-{b - 1}" for a, b in _runs(bits))


def from_idset(ids: str | IDset) -> int:
    ranges = IDset(ids)._ranges
    if ranges and ranges[-1][1] >= MAX_BIT:
        raise ValueError(f"{ids}: ranks, cores and GPUs are numbered below {MAX_BIT}")
    return sum((2 << last) - (1 << first) for first, last in ranges)


def lowest(bits: int, count: int) -> int:
    """The ``count`` lowest members, or all of them when there are fewer."""
    rest = bits
    for _ in range(count):
        rest &= rest - 1
    return bits ^ rest
