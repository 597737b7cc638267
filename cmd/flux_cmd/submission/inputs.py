"""The input lists of ``flux bulksubmit``, and their combinations."""

import math
import os
from collections.abc import Iterator
from typing import NamedTuple

from flux._reading import read_text

_MAX_LIST_BYTES = 64 << 20
_DELIMITERS = (":::", ":::+", "::::", "::::+")


class _List(NamedTuple):
    items: list[str]
    #: A linked list adds no combinations. It is gone through beside them, again and again.
    is_linked: bool


class Inputs:
    """Splits a command line into the command, and the lists that follow it or are on stdin."""

    def __init__(self, words: list[str], separator: str | None) -> None:
        groups: list[list[str]] = [[]]
        for word in words:
            if word in _DELIMITERS:
                groups.append([])
            groups[-1].append(word)
        self.command = groups.pop(0) or ["{}"]
        if not groups and os.isatty(0):
            raise ValueError("there are no inputs: list them after :::, or pipe them in")
        self.lists = [_list(group, separator) for group in groups or [["::::", "-"]]]
        free = [len(each.items) for each in self.lists if not each.is_linked]
        if not free:
            raise ValueError("a linked input needs another one, after ::: or ::::")
        self.count = math.prod(free)
        if self.count and not all(each.items for each in self.lists):
            raise ValueError("a linked input is empty")

    def combination(self, index: int) -> list[str]:
        """The last list turns fastest."""
        chosen, rest = [], index
        for items, is_linked in reversed(self.lists):
            chosen.append(items[(index if is_linked else rest) % len(items)])
            rest //= 1 if is_linked else len(items)
        return chosen[::-1]


def _list(group: list[str], separator: str | None) -> _List:
    delimiter, *words = group
    if delimiter.startswith("::::"):
        if len(words) != 1:
            raise ValueError(f"{delimiter} must be followed by one file")
        words = list(_items(words[0], separator))
    return _List(words, delimiter.endswith("+"))


def _items(path: str, separator: str | None) -> Iterator[str]:
    text = read_text(path, _MAX_LIST_BYTES, nul_ok=separator == "\0")
    if separator != "\0":
        text = text.rstrip("\n")
    return (item for item in text.split(separator) if item.strip())
