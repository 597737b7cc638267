"""Options written in a batch script, on lines such as ``# flux: -N4`` (RFC 36)."""

import re
import shlex
from collections.abc import Iterator

_SENTINEL = re.compile(r"(\W*)(?:flux|FLUX):")
_PIECE = re.compile(
    r"""(?P<space> \s+ (?:\#.*)? )
      | (?P<triple> \"{3}|'{3}) (?P<literal> .*?) (?P=triple)
      | (?P<opening> \"{3}|'{3}) \s*$
      | (?P<usual> '[^']*' | "(?:[^"\\]|\\.)*" | \\. | [^\s'"\\]+ )
      | (?P<stray> .)""",
    re.VERBOSE,
)


def find_directives(script: str, name: str) -> list[tuple[int, list[str]]]:
    """The line number and the words of each directive."""
    lines = _directive_lines(script, name)
    found = []
    for number, text in lines:
        try:
            words = _words(text, lines)
        except _Malformed as error:
            raise ValueError(f"{name}: line {number}: {error}") from None
        if words and not words[0].startswith("-"):
            raise ValueError(f"{name}: line {number}: the directive {words[0]!r} is not an option")
        found.append((number, words))
    return [(number, words) for number, words in found if words]


class _Malformed(Exception):
    pass


def _directive_lines(script: str, name: str) -> Iterator[tuple[int, str]]:
    sentinel = prefix = ""
    ended_at = 0
    for number, line in enumerate(script.split("\n"), 1):
        if not (match := _SENTINEL.match(line)):
            if sentinel and line.strip() and not line.startswith(prefix):
                ended_at = ended_at or number
        elif ended_at:
            problem = f"orphan directive: the directives ended at line {ended_at}"
            raise ValueError(f"{name}: line {number}: {problem}")
        elif sentinel and match[0] != sentinel:
            problem = f"the sentinel changed from {sentinel!r} to {match[0]!r}"
            raise ValueError(f"{name}: line {number}: {problem}")
        else:
            # Among "# flux:" lines, a bare "#" is a comment like any other.
            sentinel, prefix = match[0], match[1].rstrip() or match[1]
            yield number, line[match.end() :]


def _words(text: str, following: Iterator[tuple[int, str]]) -> list[str]:
    """Split as a shell does. A triple quote at the end takes in the lines up to its partner."""
    words: list[list[str]] = []
    for piece in _PIECE.finditer(f" {text}"):
        if piece["space"]:
            words.append([])
        elif piece["triple"]:
            words[-1].append(piece["literal"])
        elif piece["opening"]:
            indent = text[: len(text) - len(text.lstrip())]
            words[-1].append(_literal(piece["opening"], indent, following))
        elif piece["usual"]:
            words[-1] += shlex.split(piece["usual"])
        else:
            raise _Malformed("a quotation is not closed")
    return ["".join(pieces) for pieces in words if pieces]


def _literal(quote: str, indent: str, lines: Iterator[tuple[int, str]]) -> str:
    content: list[str] = []
    for _, line in lines:
        line = line.removeprefix(indent)
        if line.rstrip().endswith(quote):
            return "\n".join([*content, line.rstrip().removesuffix(quote)])
        content.append(line)
    raise _Malformed(f"the {quote} is never closed")
