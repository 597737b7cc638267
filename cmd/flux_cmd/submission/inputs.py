"""The input lists of ``flux bulksubmit``, and their combinations."""

import math
import os
import re
from typing import NamedTuple

from flux.job._building.near_misses import excerpt, warn_once
from flux_cmd.submission.sweep import MAX_JOBS
from flux_common.host.reading import in_words, read_text

_MAX_LIST_BYTES = 64 << 20
_UTF16_MARKS = ("\udcff\udcfe", "\udcfe\udcff")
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
            elif re.match(r":::|::\+?$|\+:::", word):
                warn_once(f"{excerpt(word)} starts no list; write ::: or :::: as a word of its own")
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
        words = _items(words[0], separator)
    return _List(words, delimiter.endswith("+"))


def _items(path: str, separator: str | None) -> list[str]:
    name, text = in_words(path), read_text(path, _MAX_LIST_BYTES, nul_ok=True)
    if text.startswith(_UTF16_MARKS):
        raise ValueError(f"{name} is not UTF-8 text: save it as UTF-8, not UTF-16")
    if separator != "\0":
        if "\0" in text:
            hint = r"if its NUL bytes separate the items, give --sep='\0'"
            raise ValueError(f"{name} is not UTF-8 text; {hint}")
        text = text.rstrip("\n")
    if separator and "\n" not in separator:
        has_lines = "\n" in text.rstrip("\n")
        if separator not in text and (has_lines or len(separator) > 1):
            warn_once(f"{name} is one item, because --sep={separator} does not occur in it")
        elif has_lines and separator != "\0":
            warn_once(f"{name} is split at --sep={separator} alone, so its items hold line ends")
    if comment := re.search(r"(?m)^#(?: .*)?$", text):
        warn_once(f"{name}: a list has no comments, so {excerpt(comment[0])!r} is an input too")
    items: list[str] = []
    while text:  # In portions, since far too many short items would fill the memory.
        portion = text.split(separator, MAX_JOBS)
        text = portion.pop() if len(portion) > MAX_JOBS else ""
        items += filter(str.strip, portion)
        if len(items) > MAX_JOBS:
            raise ValueError(f"{name} is over the limit of {MAX_JOBS} items")
    return items
