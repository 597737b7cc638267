"""Durations (RFC 23), dates, and dotted keys in nested dictionaries."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from datetime import datetime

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


def parse_datetime(string: str, now: "datetime | None" = None) -> "datetime":
    """A moment such as ``-6h``, ``+30m``, ``yesterday``, ``2030-06-21 6am`` or ``last Monday``."""
    from flux_common.formats.dates import parse

    return parse(string, now)


def set_treedict(in_dict: dict[str, Any], key: str, val: Any) -> None:
    """Set ``a.b.c`` in nested dictionaries, making those that are missing."""
    *parents, leaf = key.split(".")
    for parent in parents:
        in_dict = in_dict.setdefault(parent, {})
        if not isinstance(in_dict, dict):
            raise ValueError(f"cannot set {key}: {parent} already has a value")
    in_dict[leaf] = val


def get_treedict(in_dict: Any, key: str, default: Any = None) -> Any:
    """Get ``a.b.c`` from nested dictionaries."""
    for part in key.split("."):
        if not isinstance(in_dict, dict) or part not in in_dict:
            return default
        in_dict = in_dict[part]
    return in_dict
