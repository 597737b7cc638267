"""Values that are typed on the command line, and waiting for as long as a --timeout says."""

import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from flux_common import constants

if TYPE_CHECKING:
    from flux.future import Future

_URGENCIES = {
    "hold": constants.FLUX_JOB_URGENCY_HOLD,
    "default": constants.FLUX_JOB_URGENCY_DEFAULT,
    "expedite": constants.FLUX_JOB_URGENCY_EXPEDITE,
}


def split_commas(values: Iterable[str] | None) -> list[str]:
    """The names in the values of an option that may be repeated, each once.

    An empty name stays, or an unset variable in ``-q "$QUEUE"`` would choose everything.
    """
    return list(dict.fromkeys(name for text in values or () for name in text.split(",")))


def results_within(stream: "Future", seconds: float) -> Iterator[Any]:
    """The results of a stream. Raises ``TimeoutError`` if it is still waiting after so long."""
    deadline = time.monotonic() + seconds
    try:
        while (item := stream.wait_for(max(deadline - time.monotonic(), 0))._next()) is not None:
            yield item
    finally:
        stream.cancel()


def parse_count(option: str, text: str | None) -> int | None:
    if text is not None and not text.isdecimal():
        raise ValueError(f"{option}: {text!r} is not a whole number")
    return None if text is None else int(text)


def parse_urgency(text: str) -> int:
    if text.isdecimal() and int(text) <= constants.FLUX_JOB_URGENCY_MAX:
        return int(text)
    if text.lower() not in _URGENCIES:
        raise ValueError(f"urgency {text!r} is not from 0 to 31, hold, default or expedite")
    return _URGENCIES[text.lower()]
