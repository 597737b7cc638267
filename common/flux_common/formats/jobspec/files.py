"""The files that a jobspec carries (RFC 37), for the job's temporary directory."""

import base64
import stat
from typing import NamedTuple

from flux_common.formats.eventlog import compact_json
from flux_common.formats.fields import Fields, os_text


class File(NamedTuple):
    path: str
    mode: int
    #: The content, or the target of a link.
    data: bytes
    #: More than the length of ``data`` for a file that is one hole.
    size: int


def parse_files(system: Fields) -> tuple[File, ...]:
    if isinstance(listed := system.table.get("files"), list):
        entries = [Fields(item, "a file of the jobspec") for item in listed]
        return tuple(_file(entry.get("path", str), entry) for entry in entries)
    files = system.within("files")
    return tuple(_file(path, files.within(path)) for path in files.table)


def _file(path: str, entry: Fields) -> File:
    if {"", ".", ".."}.intersection(os_text(path, "a file's name").split("/")):
        raise entry.bad("path", f"is {path!r}, but must be relative, with no . or .. in it")
    mode = entry.get("mode", int)
    if mode >> 16 or stat.S_IFMT(mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
        raise entry.bad("mode", "must be that of a file, a directory or a symbolic link")
    if "data" not in entry.table:
        if not 0 <= (size := entry.get("size", int, 0)) < 1 << 63:
            raise entry.bad("size", "is not the size of a file")
        return File(path, mode, b"", size)
    data = _content(entry, stat.S_ISLNK(mode))
    if stat.S_ISLNK(mode) and b"\0" in data:
        raise entry.bad("data", "is the target of a link, and cannot have a NUL in it")
    return File(path, mode, data, len(data))


def _content(entry: Fields, link: bool) -> bytes:
    if not link and "encoding" not in entry.table:
        return compact_json(entry.table["data"]).encode()
    encoding, text = entry.choice("encoding", "utf-8", ("utf-8", "base64")), entry.get("data", str)
    try:
        if encoding == "base64":
            return base64.b64decode(text, validate=True)
        return text.encode(errors="surrogateescape")
    except ValueError:
        raise entry.bad("data", f"is not valid {encoding}") from None
