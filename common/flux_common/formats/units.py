"""Durations (RFC 23), sizes and counts, as users write and read them."""

import re

_SIZE_UNITS = "KMGTP"
_SECONDS = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0}


def parse_fsd(fsd_string: str) -> float:
    """The seconds in a Flux standard duration, such as ``30s``, ``1.5h`` or ``inf``."""
    unit = next((unit for unit in _SECONDS if fsd_string.endswith(unit)), "")
    number = fsd_string.removesuffix(unit)
    try:
        seconds = float(number) * _SECONDS.get(unit, 1.0)
    except ValueError:
        seconds = -1.0
    if not seconds >= 0 or "_" in number or (unit and seconds == float("inf")):
        raise ValueError(f"{fsd_string[:100]!r} is not a duration, such as 30s, 5m, 1.5h or 2d")
    return seconds


def fsd(secs: float) -> str:
    """Seconds as a Flux standard duration, to four figures or so."""
    if secs == float("inf"):
        return "inf"
    if secs < _SECONDS["ms"]:
        return "0s"
    if secs < 10:
        return f"{secs:.3f}s"
    unit = next(unit for unit in "dhms" if secs >= _SECONDS[unit])
    return f"{secs / _SECONDS[unit]:.4g}{unit}"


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
