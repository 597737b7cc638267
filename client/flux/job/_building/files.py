"""Packs the files that travel in a jobspec (RFC 37)."""

import base64
import os
import re
import stat
from functools import lru_cache
from typing import Any

from flux_common.host.reading import read_bytes

MAX_CARRIED = 4 << 20
_RESERVED = ("script", "conf.json")


def packed(content: bytes, permissions: int) -> dict[str, Any]:
    entry = {"mode": stat.S_IFREG | permissions, "size": len(content)}
    if not content:
        return entry
    try:
        return entry | {"data": content.decode(), "encoding": "utf-8"}
    except UnicodeDecodeError:
        return entry | {"data": base64.b64encode(content).decode(), "encoding": "base64"}


@lru_cache(maxsize=8)
def added_file(argument: str) -> tuple[str, dict[str, Any]]:
    """The name and the entry for ``[NAME[:PERMISSIONS]=]PATH``, or for lines in place of PATH."""
    name, is_named, source = argument.partition("=")
    if not is_named:
        name, source = os.path.basename(argument), argument
    permissions = None
    if is_named and (given := re.fullmatch("(.*):([0-7]+)", name)):
        name, permissions = given[1], int(given[2], 8) & 0o777
    if "\n" in name or name in _RESERVED or {"", ".", ".."}.intersection(name.split("/")):
        raise ValueError(f"--add-file: {name!r} cannot be the file's name; give one with NAME=")
    if "\n" in source:
        content, usual = os.fsencode(source), 0o600
    else:
        content, usual = read_bytes(source, MAX_CARRIED), os.stat(source).st_mode & 0o777
    return name, packed(content, usual if permissions is None else permissions)
