"""Reads the files that users name, and packs those that travel in a jobspec (RFC 37)."""

import base64
import os
import re
import stat
from functools import lru_cache
from typing import Any

MAX_CARRIED = 4 << 20
_RESERVED = ("script", "conf.json")


def read_bytes(path: str, limit: int) -> bytes:
    """The content of a file, or of standard input for ``-``."""
    with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
        content = file.read(limit + 1)
    if len(content) > limit:
        raise ValueError(f"{in_words(path)} is over the limit of {limit >> 20} MiB")
    return content


def read_text(path: str, limit: int, nul_ok: bool = False) -> str:
    """Text without a byte-order mark, and with Unix line ends."""
    text = read_bytes(path, limit).decode("utf-8-sig", "surrogateescape")
    if "\0" not in text:
        return re.sub("\r\n?" if "\n" not in text else "\r\n", "\n", text)
    if not nul_ok:
        raise ValueError(f"{in_words(path)} has NUL bytes in it: save it as UTF-8, not UTF-16")
    return text


def in_words(path: str) -> str:
    return "standard input" if path == "-" else path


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
