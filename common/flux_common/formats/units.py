"""Counts and sizes, as the scheduler's sentences show them."""

import re

_SIZE_UNITS = "KMGTP"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def size_text(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, len(_SIZE_UNITS))
    return f"{size / 1024**power:.4g}{_SIZE_UNITS[power - 1] if power else 'B'}"


def parse_size(text: str) -> int:
    """The bytes in a size such as ``512M`` or ``1.5GiB``. Units are powers of 1024."""
    match = re.fullmatch(rf"(\d{{1,18}}(?:\.\d+)?) ?([{_SIZE_UNITS}])(?:i?B)?", text, re.IGNORECASE)
    if not match:
        raise ValueError(f"{text!r} is not a size with a unit, such as 512M or 256G")
    return int(float(match[1]) * 1024 ** (_SIZE_UNITS.index(match[2].upper()) + 1))
