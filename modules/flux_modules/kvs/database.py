"""The SQLite file, its format, and its transactions. Used by the storage thread only."""

import errno
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import chain
from typing import Any

FORMAT = 1
FILE_NAME = "kvs.sqlite"

_SCHEMA = f"""
BEGIN;
-- Every change to every key. A row counts from `version` until `ended`, or until now if NULL.
CREATE TABLE changes (
    id INTEGER PRIMARY KEY, key TEXT NOT NULL, version INTEGER NOT NULL,
    kind INTEGER NOT NULL, data BLOB NOT NULL, ended INTEGER);
CREATE INDEX changes_by_key ON changes (key, version);
CREATE INDEX history ON changes (ended) WHERE ended IS NOT NULL;
-- For keys whose history was pruned, the oldest version that a watch can start from.
CREATE TABLE horizons (key TEXT PRIMARY KEY, version INTEGER NOT NULL) WITHOUT ROWID;
-- The latest version, unless the last row of `changes` has a later one.
CREATE TABLE clock (version INTEGER NOT NULL);
INSERT INTO clock VALUES (0);
CREATE TABLE namespaces (number INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL UNIQUE);
CREATE TABLE environments (digest TEXT PRIMARY KEY, text TEXT NOT NULL);
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY, phase INTEGER NOT NULL, position REAL NOT NULL,
    state INTEGER NOT NULL, result INTEGER NOT NULL, queue BLOB NOT NULL,
    environment TEXT, summary BLOB NOT NULL);
CREATE INDEX listing ON jobs (phase, position);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
# Old releases of SQLite allow 999 variables in a statement.
_ROWS_PER_STATEMENT = 64


def storage_error(error: Exception) -> OSError:
    number = errno.ENOSPC if "full" in str(error) else errno.EIO
    return OSError(number, f"the KVS could not use its storage: {error}")


@cache
def _values(columns: int, rows: int) -> str:
    return ",".join([f"({','.join('?' * columns)})"] * rows)


class Database:
    def __init__(self, directory: str, temporary: bool) -> None:
        os.makedirs(directory, 0o700, exist_ok=True)
        path = os.path.join(directory, FILE_NAME)
        self._connection = sqlite3.connect(
            path, timeout=0, isolation_level=None, check_same_thread=False, cached_statements=512
        )
        self.execute = self._connection.execute
        try:
            self._prepare(path, temporary)
        except (sqlite3.Error, OSError) as error:
            self.close()
            if "locked" in str(error):
                raise OSError(errno.EBUSY, f"{directory} is in use by another instance") from None
            if isinstance(error, sqlite3.Error):
                raise OSError(errno.EIO, f"{path}: {error}") from None
            raise

    def _prepare(self, path: str, temporary: bool) -> None:
        # The exclusive lock keeps other instances out, and lets WAL do without shared memory,
        # which network file systems lack. It must come first.
        self.execute("PRAGMA locking_mode = EXCLUSIVE")
        found = self.value("PRAGMA user_version")
        if found not in (0, FORMAT):
            raise OSError(errno.ENOTSUP, f"{path} has format {found}; this release reads {FORMAT}")
        if not found:
            self.execute("PRAGMA auto_vacuum = INCREMENTAL")
        # Either setting survives a killed process. Only a power cut tells them apart, and
        # nobody comes back for a temporary directory after one.
        self.execute(f"PRAGMA synchronous = {'OFF' if temporary else 'NORMAL'}")
        self.execute("PRAGMA journal_mode = WAL")
        self.execute("PRAGMA wal_autocheckpoint = 4000")
        if not found:
            self._connection.executescript(_SCHEMA)

    def value(self, query: str, *parameters: Any) -> Any:
        """The first column of the first row, or None."""
        row = self.execute(query, parameters).fetchone()
        return row[0] if row else None

    def insert(self, statement: str, rows: Sequence[Sequence[Any]]) -> None:
        """Insert many rows at once. ``executemany`` would trade the GIL for every row."""
        for start in range(0, len(rows), _ROWS_PER_STATEMENT):
            part = rows[start : start + _ROWS_PER_STATEMENT]
            values = _values(len(part[0]), len(part))
            self.execute(f"{statement} VALUES {values}", list(chain.from_iterable(part)))

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self.execute("BEGIN")
        try:
            yield
            self.execute("COMMIT")
        finally:
            if self._connection.in_transaction:
                self.execute("ROLLBACK")

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Inside a transaction: undo just this part when it is refused."""
        self.execute("SAVEPOINT part")
        try:
            yield
        except OSError:
            self.execute("ROLLBACK TO part")
            self.execute("RELEASE part")
            raise
        self.execute("RELEASE part")

    def sync(self) -> None:
        """Make all that is committed safe from a power cut."""
        self.execute("PRAGMA wal_checkpoint(FULL)")

    def close(self) -> None:
        self._connection.close()
