"""Files that list hosts: hostlists between spaces and line ends, and comments from ``#`` on."""

import re
from collections.abc import Iterator

from flux_common.formats.hostlist import Hostlist

_CONTENT = re.compile(r"^[^\S\n]*([^#\s][^#\n]*)", re.MULTILINE)
# RFC 29 would take slots=4 (Open MPI), node1:4 (MPICH) and a spreadsheet's a;b for host names.
_NOT_A_NAME = re.compile(r"""[=;"'/]|^[^:]*:[0-9]+,?$""")


def hosts_by_line(text: str) -> Iterator[Hostlist]:
    """The hosts of each line that has any. Raises ``ValueError``, which names the line."""
    if "\0" in text:
        raise ValueError("it is not UTF-8 text: save it as UTF-8, not UTF-16")
    for line in _CONTENT.finditer(text):
        try:
            yield _hosts(line[1].split())
        except ValueError as error:
            number = text.count("\n", 0, line.start()) + 1
            raise ValueError(f"line {number}: {error}") from None


def _hosts(words: list[str]) -> Hostlist:
    for word in words:
        is_count = word.isdecimal() and not words[0].isdecimal()
        if is_count or _NOT_A_NAME.search(word):
            raise ValueError(
                f"{word[:100]!r} is not a host: write only names, once for each time they count"
            )
    return Hostlist(words)
