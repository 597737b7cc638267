"""Parses jobspecs that come again and again, or that differ only in their command's arguments.

The jobs of a sweep then share all the rest, which is most of the time and memory that one takes.
"""

import json
from functools import lru_cache

from flux_common.formats.eventlog import compact_json
from flux_common.formats.fields import os_text
from flux_common.formats.jobspec.spec import Spec, parse_spec

_BEFORE_COMMAND = '"tasks":[{"command":'
_MARK = "the-arguments-of-a-sweep"
_MAX_SWEEP_TEXT = 1 << 16
_decoder = json.JSONDecoder()
_cached_pattern = lru_cache(maxsize=8)(parse_spec)


@lru_cache(maxsize=32)
def cached_spec(text: str) -> Spec:
    """The same as ``parse_spec``."""
    try:
        return _from_pattern(text) or parse_spec(text)
    except (OSError, ValueError, RecursionError):
        return parse_spec(text)  # Its sentence is about the text as it is.


def _from_pattern(text: str) -> Spec | None:
    before, found, after = text.partition(_BEFORE_COMMAND)
    if not found or len(text) > _MAX_SWEEP_TEXT or _MARK in text:
        return None
    words, end = _decoder.raw_decode(after)
    if type(words) is not list or len(words) < 2:
        return None
    pattern = _cached_pattern(before + found + compact_json([words[0], _MARK]) + after[end:])
    name, *arguments = pattern.program.command
    if arguments != [_MARK]:
        return None  # What was found is some attribute, and not the job's command.
    command = [name, *(os_text(word, "an argument") for word in words[1:])]
    program = pattern.program._replace(command=command)
    return pattern._replace(text=text, program=program, program_data=program.encode())
