"""The tree of keys, kept as the log of its changes. Used by the storage thread only.

A key's value is its last PUT and the APPENDs since. A directory is a MKDIR, or just has keys
under it, as those of jobs do. Rows that have been replaced stay for watchers, up to a bound;
after that the key's horizon moves up. Rows that were only ever appended to are never pruned.
"""

import errno
from collections import deque
from typing import NamedTuple

from flux._errors import plain
from flux._kvs_protocol import Change
from flux_modules.kvs.database import Database
from flux_modules.kvs.keys import below

HISTORY_ROWS = 100_000
HISTORY_BYTES = 64 << 20
_PAGE_BYTES = 1 << 20
_PAGE_ROWS = 4096

_INSERT = "INSERT INTO changes (key, version, kind, data)"
_VALUE_KINDS = (Change.PUT, Change.APPEND, Change.JOBSPEC)


class Page(NamedTuple):
    #: Each ``(version, kind, data)``.
    changes: list[tuple[int, int, bytes]]
    #: The page holds all that happened to the key up to this version.
    complete: int


class Tree:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.reload()

    def reload(self) -> None:
        """Read what is kept in memory: at the start, and after a failed transaction."""
        value = self._database.value
        last_row = value("SELECT version FROM changes ORDER BY id DESC LIMIT 1")
        self.version: int = max(value("SELECT version FROM clock"), last_row or 0)
        self._history: deque[tuple[int, int, int]] = deque(
            self._database.execute(
                "SELECT ended, count(*), sum(length(data)) FROM changes"
                " WHERE ended IS NOT NULL GROUP BY ended ORDER BY ended"
            )
        )
        self._history_rows = sum(rows for _, rows, _ in self._history)
        self._history_bytes = sum(size for _, _, size in self._history)

    # Writing

    def record(self, rows: list[tuple[str, int, bytes]], root: str) -> None:
        """One commit of keys that need no checks, because only their writer touches them."""
        self.version = version = self.version + 1
        self._database.insert(_INSERT, [(f"{root}.{k}", version, *rest) for k, *rest in rows])

    def commit(self, changes: list[tuple[str, Change, bytes]]) -> set[str]:
        """Apply all of ``changes`` or none. Returns the keys that changed."""
        version = self.version + 1
        touched: set[str] = set()
        with self._database.all_or_nothing():
            for key, kind, data in changes:
                self._apply(key, kind, data, version, touched)
        self.version = version
        self._database.execute("UPDATE clock SET version = ?", (version,))
        self._prune(version)
        return touched

    def _apply(self, key: str, kind: Change, data: bytes, version: int, touched: set[str]) -> None:
        if kind != Change.UNLINK:
            self._make_parents(key, version, touched)
        if kind != Change.APPEND:
            self._remove(key, version, touched, with_tombstone=kind == Change.UNLINK)
        elif self.is_directory(key):
            raise plain(errno.EISDIR)
        if kind != Change.UNLINK:
            self._database.insert(_INSERT, [(key, version, int(kind), data)])
            touched.add(key)

    def _make_parents(self, key: str, version: int, touched: set[str]) -> None:
        parent = key.rpartition(".")[0]
        while "." in parent and self._kind(parent) != Change.MKDIR:
            self._end("key = ?", (parent,), version)
            self._database.insert(_INSERT, [(parent, version, int(Change.MKDIR), b"")])
            touched.add(parent)
            parent = parent.rpartition(".")[0]

    def _remove(self, key: str, version: int, touched: set[str], with_tombstone: bool) -> None:
        removed = self._end("key >= ? AND key < ?", below(key), version)
        if self._end("key = ?", (key,), version) and with_tombstone:
            removed.append(key)
        tombstones = [(gone, version, int(Change.UNLINK), b"", version) for gone in removed]
        self._database.insert("INSERT INTO changes (key, version, kind, data, ended)", tombstones)
        touched.update(removed)

    def _end(self, where: str, parameters: tuple[str, ...], version: int) -> list[str]:
        execute = self._database.execute
        live = f"WHERE {where} AND ended IS NULL"
        keys = [key for (key,) in execute(f"SELECT DISTINCT key FROM changes {live}", parameters)]
        if keys:
            execute(f"UPDATE changes SET ended = {version} {live}", parameters)
        return keys

    def _prune(self, version: int) -> None:
        execute = self._database.execute
        rows, size = execute(
            "SELECT count(*), total(length(data)) FROM changes WHERE ended = ?", (version,)
        ).fetchone()
        if rows:
            self._history.append((version, rows, int(size)))
            self._history_rows += rows
            self._history_bytes += int(size)
        while self._history_rows > HISTORY_ROWS or self._history_bytes > HISTORY_BYTES:
            ended, rows, size = self._history.popleft()
            self._history_rows -= rows
            self._history_bytes -= size
            execute(
                "REPLACE INTO horizons SELECT key, ended FROM changes WHERE ended = ?", (ended,)
            )
            execute("DELETE FROM changes WHERE ended = ?", (ended,))

    # Reading

    def _kind(self, key: str) -> int | None:
        kind: int | None = self._database.value(
            "SELECT kind FROM changes WHERE key = ? ORDER BY version DESC, id DESC LIMIT 1", key
        )
        return kind

    def _first_live(self, start: str, stop: str) -> str | None:
        key: str | None = self._database.value(
            "SELECT key FROM changes INDEXED BY changes_by_key"
            " WHERE key >= ? AND key < ? AND ended IS NULL ORDER BY key LIMIT 1",
            start,
            stop,
        )
        return key

    def is_value(self, key: str) -> bool:
        return self._kind(key) in _VALUE_KINDS

    def is_directory(self, key: str) -> bool:
        return (
            "." not in key or self._kind(key) == Change.MKDIR or bool(self._first_live(*below(key)))
        )

    def entries(self, directory: str) -> dict[str, bool]:
        """The names in a directory, and whether each is a directory itself."""
        prefix, stop = below(directory)
        found, cursor = {}, prefix
        while key := self._first_live(cursor, stop):
            name, deeper, _ = key.removeprefix(prefix).partition(".")
            found[name] = bool(deeper) or self._kind(key) == Change.MKDIR
            cursor = f"{prefix}{name}/" if deeper else f"{key}\x01"
        return found

    def value_start(self, key: str, version: int) -> int:
        """The version after which come the changes that make up the value at ``version``."""
        start: int | None = self._database.value(
            "SELECT version FROM changes WHERE key = ? AND version <= ? AND kind != ?"
            " ORDER BY version DESC LIMIT 1",
            *(key, version, int(Change.APPEND)),
        )
        return start - 1 if start else 0

    def check_held(self, key: str, version: int) -> None:
        horizon = self._database.value("SELECT version FROM horizons WHERE key = ?", key) or 0
        if version < horizon:
            sentence = f"version {version} is no longer held; the oldest is {horizon}"
            raise OSError(errno.ESTALE, sentence)

    def page(self, key: str, after: int, until: int) -> Page:
        """Some changes to a key, from after one version up to another, in whole commits."""
        changes: list[tuple[int, int, bytes]] = []
        size = 0
        rows = self._database.execute(
            "SELECT version, kind, data FROM changes"
            " WHERE key = ? AND version > ? AND version <= ? ORDER BY version, id",
            (key, after, until),
        )
        for row in rows:
            if (size >= _PAGE_BYTES or len(changes) >= _PAGE_ROWS) and row[0] != changes[-1][0]:
                rows.close()
                return Page(changes, changes[-1][0])
            changes.append(row)
            size += len(row[2])
        return Page(changes, until)
