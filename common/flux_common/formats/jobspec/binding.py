"""The shell options ``cpu-affinity`` and ``gpu-affinity``."""

import re
from typing import NamedTuple

from flux_common.formats.fields import Fields

_MAX_MAP = 1 << 16
_MASK = re.compile(r"0x[0-9a-f]+(,(0x[0-9a-f]{1,8})?)*", re.IGNORECASE)
_RANGE = re.compile(r"([0-9]{1,4})(?:-([0-9]{1,4}))?")


class Binding(NamedTuple):
    #: "on" gives each task all that the job has on the node. Else "off", "per-task" or "map".
    mode: str = "off"
    #: For "map": a bit set for each task of a node, used in turn.
    sets: tuple[int, ...] = ()
    verbose: bool = False
    dry_run: bool = False


def parse_binding(options: Fields, key: str) -> Binding:
    flags, has_map, listed = options.get(key, str, "on").partition("map:")
    words = {word for word in flags.split(",") if word}
    modes = [*(words - {"verbose", "dry-run"}), *(["map"] if has_map else [])] or ["on"]
    if len(modes) > 1 or not (has_map or modes[0] in ("on", "off", "per-task")):
        raise options.bad(key, "must be one of: on, off, per-task, map:LIST")
    if len(listed) > _MAX_MAP:
        raise options.bad(key, f"has a map of over {_MAX_MAP} characters")
    sets = tuple(_bit_set(text) for text in listed.split(";")) if has_map else ()
    if not all(sets):
        raise options.bad(key, f"has the map {listed!r}, which is not like 0-1;2,3;0x30")
    return Binding(modes[0], sets, bool(words & {"verbose", "dry-run"}), "dry-run" in words)


def _bit_set(text: str) -> int:
    """From a list of ranges, a mask, or hwloc's mask of 32-bit words. Zero if it is none."""
    bits = 0
    if _MASK.fullmatch(text):
        for word in text.split(","):
            bits = bits << 32 | int(word or "0", 16)
        return bits
    for word in text.split(","):
        if not (match := _RANGE.fullmatch(word)) or int(match[2] or match[1]) < int(match[1]):
            return 0
        bits |= (2 << int(match[2] or match[1])) - (1 << int(match[1]))
    return bits
