"""Files in the KVS.

``archive.NAME`` is the index: a line of JSON for each file, with RFC 37's ``path``, ``mode``,
``mtime``, ``size``, and ``data`` for a link's target. Each ``create`` puts the contents of its
files end to end in a key under ``archive.NAME_blobs``, which its entries name as their ``part``.
The index is written last, so an archive is never seen half made.
"""

import errno
import json
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any

from flux.core.handle import Flux
from flux.kvs._changes import ChangeDecoder
from flux.kvs._requests import ChangeStream, CommitFuture, Operation, kind_of
from flux_cmd.framework.cli import reworded
from flux_common.constants import FLUX_RPC_STREAMING
from flux_common.errors import invalid
from flux_common.formats.eventlog import compact_json
from flux_common.protocol.kvs import Change

Entry = dict[str, Any]
OnEntry = Callable[[Entry], None]

_CHUNK = 1 << 20


def _walk(path: str) -> Iterator[tuple[str, os.stat_result]]:
    """The path and all that is under it. A directory comes after what is in it."""
    status = os.lstat(path)
    if stat.S_ISDIR(status.st_mode):
        for name in sorted(os.listdir(path)):
            yield from _walk(os.path.join(path, name))
    elif not (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
        raise invalid(f"{path}: only files, directories and symbolic links can be archived")
    yield path, status


def _contained(path: str) -> str:
    """The path without what would lead out of the directory that it is extracted to."""
    parts = os.path.normpath(path).split("/")
    return "/".join(part for part in parts if part not in ("", ".", ".."))


class _Contents:
    """Reads the contents of the files in one part, from first to last."""

    def __init__(self, handle: Flux, key: str, namespace: str) -> None:
        request = ChangeDecoder(key, namespace, watch=False).request
        responses = handle.rpc("kvs.read", request, flags=FLUX_RPC_STREAMING)._stream()
        self._pieces = (data for response in responses for _, _, data in response["changes"])
        self._piece = memoryview(b"")

    def take(self, size: int) -> Iterator[memoryview]:
        while size:
            if not self._piece:
                if (piece := next(self._pieces, None)) is None:
                    raise OSError(errno.EIO, "the archive's contents are cut short")
                self._piece = memoryview(piece)
            taken, self._piece = self._piece[:size], self._piece[size:]
            size -= len(taken)
            yield taken


class Archive:
    def __init__(self, handle: Flux, name: str, namespace: str) -> None:
        if not name or name.endswith("_blobs"):
            raise invalid(f"{name!r} is not a name: it is empty, or ends in _blobs")
        # With a dot in its key, the archive data.v2 would take the place of the archive data.
        self.key = "archive." + name.replace("%", "%25").replace(".", "%2E")
        self._blobs = f"{self.key}_blobs"
        self._handle = handle
        self._namespace = namespace

    def exists(self) -> bool:
        return kind_of(self._handle, self.key, self._namespace) is not None

    def _commit(self, *operations: Operation) -> None:
        CommitFuture(self._handle, operations, self._namespace).get()

    def remove(self) -> None:
        self._commit(Operation(self.key, Change.UNLINK), Operation(self._blobs, Change.UNLINK))

    def add(self, paths: list[str], replace: bool, report: OnEntry) -> None:
        """Store files. With ``replace``, the old ones go only once all the new are stored."""
        replaced = {entry["part"] for entry in self.entries()} if replace and self.exists() else ()
        part = os.urandom(8).hex()
        try:
            index = "".join(f"{compact_json(e)}\n" for e in self._store(paths, part, report))
            self._commit(
                Operation(self.key, Change.PUT if replace else Change.APPEND, index.encode()),
                *(Operation(f"{self._blobs}.{old}", Change.UNLINK) for old in replaced),
            )
        except (OSError, KeyboardInterrupt):
            with suppress(OSError):
                self._commit(Operation(f"{self._blobs}.{part}", Change.UNLINK))
            raise

    def _store(self, paths: list[str], part: str, report: OnEntry) -> Iterator[Entry]:
        key, unsent = f"{self._blobs}.{part}", bytearray()
        for path, status in (found for top in paths for found in _walk(top)):
            if not (name := _contained(path)):
                continue
            entry: Entry = {"path": name, "mode": status.st_mode, "mtime": int(status.st_mtime)}
            if stat.S_ISLNK(status.st_mode):
                entry["data"] = os.readlink(path)
            elif stat.S_ISREG(status.st_mode):
                entry["size"] = 0
                with open(path, "rb") as file:
                    while data := file.read(_CHUNK):
                        entry["size"] += len(data)
                        unsent += data
                        if len(unsent) >= _CHUNK:
                            self._commit(Operation(key, Change.APPEND, bytes(unsent)))
                            unsent.clear()
            report(entry)
            yield entry | {"part": part}
        self._commit(Operation(key, Change.APPEND, bytes(unsent)))

    def entries(self, wait_seconds: float | None = None) -> list[Entry]:
        waits = wait_seconds is not None and not self.exists()
        decoder = ChangeDecoder(self.key, self._namespace, waitcreate=waits, watch=waits)
        stream = ChangeStream(self._handle, decoder)
        with (
            reworded(FileNotFoundError, f"{self.key} does not exist"),
            reworded(TimeoutError, f"{self.key}: key was not created within timeout window"),
        ):
            index = stream.wait_for(wait_seconds or 0 if waits else -1).first_value()
        with suppress(ValueError, TypeError, KeyError):
            entries = [json.loads(line) for line in index.splitlines()]
            if all(e["part"] and e["mode"] and e["path"] == _contained(e["path"]) for e in entries):
                return entries
        raise invalid(f"{self.key} does not hold an archive")

    def extract(
        self, entries: list[Entry], wanted: list[Entry], overwrite: bool, report: OnEntry
    ) -> None:
        """Unpack into the working directory. Of the entries with one path, the last counts."""
        chosen = {entry["path"]: entry for entry in wanted}
        for part, members in groupby(entries, lambda entry: entry["part"]):
            contents = _Contents(self._handle, f"{self._blobs}.{part}", self._namespace)
            skipped = 0
            for entry in members:
                if chosen.get(entry["path"]) is not entry:
                    skipped += entry.get("size", 0)
                    continue
                if stat.S_ISREG(entry["mode"]):
                    for _ in contents.take(skipped):
                        pass
                    skipped = 0
                    _write_file(entry, contents, overwrite)
                report(entry)
        # Links come last, so that no file is written through one, and then the directories'
        # permissions, which might forbid the rest.
        for entry in chosen.values():
            if stat.S_ISLNK(entry["mode"]):
                _make_way(entry["path"], overwrite)
                os.symlink(entry["data"], entry["path"])
        for path, entry in sorted(chosen.items(), reverse=True):
            if stat.S_ISDIR(entry["mode"]):
                os.makedirs(path, exist_ok=True)
                _set_status(path, entry)


def _make_way(path: str, overwrite: bool) -> None:
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    if os.path.lexists(path):
        if not overwrite:
            raise OSError(errno.EEXIST, "the file exists; --overwrite would replace it", path)
        os.unlink(path)


def _write_file(entry: Entry, contents: _Contents, overwrite: bool) -> None:
    _make_way(path := entry["path"], overwrite)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        try:
            file.writelines(contents.take(entry["size"]))
            file.flush()
        except BaseException:
            os.unlink(path)
            raise
    _set_status(path, entry)


def _set_status(path: str, entry: Entry) -> None:
    os.chmod(path, stat.S_IMODE(entry["mode"]))
    os.utime(path, (entry["mtime"], entry["mtime"]))
