"""The replacement strings of ``flux bulksubmit``: ``{}``, ``{1./%}``, ``{seq:04d}``, ``{cc}``.

A text is filled in one pass, so nothing in an input is ever taken for a replacement string. Braces
that are not ours, as in ``{{id}}``, ``${HOME}`` and ``{print $1}``, stay as they are.
"""

import os
import re
from collections.abc import Callable, Sequence
from functools import cache
from itertools import count
from typing import NamedTuple

Method = Callable[[str], object]

_MAX_WIDTH_DIGITS = 4
_PLACEHOLDER = re.compile(
    r"\{\{[\w.]+\}\}"
    r"|\{(?P<source>\w*)(?:\.(?P<method>[\w%/]+))?(?::(?P<format>[^{}'\"]*))?\}"
)
_NUMBERS = ("seq", "seq1", "cc")
_METHODS: dict[str, Method] = {
    "%": lambda text: os.path.splitext(text)[0],
    "/": os.path.basename,
    "/%": lambda text: os.path.splitext(os.path.basename(text))[0],
    "//": os.path.dirname,
}


class _Field(NamedTuple):
    text: str
    source: int | str
    method: Method | None
    format: str


class Replacements:
    """``definitions`` are NAME=CODE, where the Python expression CODE has the input in ``x``."""

    def __init__(self, definitions: list[str], input_count: int) -> None:
        self._methods = _METHODS | dict(map(_defined, definitions))
        self._input_count = input_count
        self._parts = cache(self._parse)

    def occur_in(self, text: str) -> bool:
        return len(self._parts(text)) > 1

    def fill(self, inputs: Sequence[str], seq: int, cc: str, text: str, is_rule: bool) -> str:
        filled = []
        for part in self._parts(text):
            if isinstance(part, str):
                filled.append(part)
                continue
            if isinstance(part.source, int):
                value: object = inputs[part.source]
            else:
                value = cc if part.source == "cc" else seq + (part.source == "seq1")
            try:
                value = format(part.method(str(value)) if part.method else value, part.format)
            except Exception as error:  # The method is the user's own code.
                raise ValueError(f"{part.text} fails on {value!r}: {error}") from None
            filled.append(value.replace("$", "$$") if is_rule else value)
        return "".join(filled)

    def _parse(self, text: str) -> list[str | _Field]:
        parts: list[str | _Field] = []
        position, automatic = 0, count()
        for match in _PLACEHOLDER.finditer(text):
            name, method, spec = match["source"], match["method"], match["format"] or ""
            is_ours = name in ("", *_NUMBERS) or (name or "").isdecimal()
            follows_dollar = text.endswith("$", 0, match.start())
            if name is None or (follows_dollar and (spec or not is_ours)):
                continue
            if not is_ours:
                raise ValueError(f"Invalid replacement string: '{match[0]}'")
            source = name if name in _NUMBERS else int(name or next(automatic))
            if isinstance(source, int) and source >= self._input_count:
                raise ValueError(f"'{text}' needs input list {source}, counting from 0")
            if method and method not in self._methods:
                raise ValueError(f"Unknown input string method '.{method}'")
            if re.search(rf"\d{{{_MAX_WIDTH_DIGITS + 1}}}", spec):
                raise ValueError(f"{match[0]}: a width has at most {_MAX_WIDTH_DIGITS} digits")
            field = _Field(match[0], source, self._methods.get(method), spec)
            parts += [text[position : match.start()], field]
            position = match.end()
        return [*parts, text[position:]]


def _defined(definition: str) -> tuple[str, Method]:
    name, _, expression = definition.partition("=")
    try:
        code = compile(expression.strip(), "--define", "eval")
    except SyntaxError as error:
        raise ValueError(f"--define={definition}: expected NAME=CODE: {error.msg}") from None
    return name, lambda text: eval(code, {"x": text})
