"""Job ids that come as text: on standard input, and in what a broker wrote.

A broker cannot know who will read its words, so it spells an id with ``ƒ``. The command that shows
them knows whether its user wants ``f``.
"""

import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from flux_common.host.reading import read_lines
from flux_common.host.user_environment import ascii_only, user_environment

_DIGITS = "[1-9A-HJ-NP-Za-km-z]{1,11}"
# Only where brokers put an id, since a user's words and paths may have the letter too.
_IN_SENTENCE = rf"(\bjob |\bafter-[a-z]+=|(?<!\S)(?=ƒ{_DIGITS}: ))ƒ(?={_DIGITS}\b)"
_IN_PATH = rf"(?<![^/])[ƒf](?={_DIGITS}(?:/|\Z))"
_FIELDS_WITH_IDS = (
    *("context", "exception"),
    *("dependencies", "description", "note", "exception_note"),
)
_LONGEST_SHOWN = 100


def given_or_piped(given: list[str] | None) -> Iterable[str]:
    return given or (word[:_LONGEST_SHOWN] for line in read_lines("-") for word in line.split())


@cache
def _letter() -> str:
    return "f" if ascii_only(user_environment()) else "ƒ"


def respelt(sentence: str) -> str:
    return re.sub(_IN_SENTENCE, rf"\1{_letter()}", sentence) if "ƒ" in sentence else sentence


def respelt_record(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """A job's attributes or an event, before it is printed as JSON."""
    if _letter() == "ƒ":
        return record
    return {**record, **{k: _respelt_field(record[k]) for k in _FIELDS_WITH_IDS if k in record}}


def _respelt_field(value: Any) -> Any:
    if isinstance(value, list):
        return [respelt(item) if isinstance(item, str) else item for item in value]
    if isinstance(value, dict):
        return respelt_record(value)
    return respelt(value) if isinstance(value, str) else value


def respelt_attribute(name: str, value: str) -> str:
    """A broker spells these for the environment that it was started in."""
    return re.sub(_IN_PATH, _letter(), value) if name in ("jobid", "jobid-path") else value
