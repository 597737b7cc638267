"""Environments as exec wants them. Many jobs share a base, which is laid out only once."""

import ctypes
import os
import sys
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple, TypeAlias

_ENCODING = sys.getfilesystemencoding()

CStrings: TypeAlias = "ctypes.Array[ctypes.c_char_p]"


class Environment(NamedTuple):
    #: The array of pointers, with its final null.
    pointers: bytes
    search_path: str
    #: What they point into.
    owners: tuple[object, ...]


def c_strings(strings: list[bytes]) -> CStrings:
    array = (ctypes.c_char_p * (len(strings) + 1))()
    array[: len(strings)] = [*strings]
    return array


def _entries(variables: Mapping[str, object]) -> list[bytes]:
    text = "\0".join([f"{name}={value}" for name, value in variables.items() if value is not None])
    return text.encode(_ENCODING, "surrogateescape").split(b"\0") if text else []


class BaseEnvironment:
    def __init__(self, variables: Mapping[str, str | None]) -> None:
        self._variables = variables
        self._without = lru_cache(maxsize=8)(self._lay_out)

    def updated(self, changes: Mapping[str, object]) -> Environment:
        """A value of None removes its variable."""
        shared, pointers = self._without(tuple(changes))
        own = c_strings(_entries(changes))
        path = changes.get("PATH", self._variables.get("PATH"))
        search_path = os.defpath if path is None else str(path)
        return Environment(pointers + bytes(own), search_path, (shared, own))

    def _lay_out(self, left_out: tuple[str, ...]) -> tuple[object, bytes]:
        strings = c_strings(_entries({**self._variables, **dict.fromkeys(left_out)}))
        return strings, bytes(strings)[: -ctypes.sizeof(ctypes.c_char_p)]
