"""The SQLite file, its format, and its transactions. Used by the storage thread only.

Deleting takes room too: for the deletion in the write-ahead log, and before that for the log's
pages in the file. So a state directory has a reserve, a little larger than the log, which is given
up when a deletion finds the disk full.
"""

import errno
import os
import shutil
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import chain
from typing import Any

from flux._kvs_protocol import Change

FORMAT = 1
FILE_NAME = "kvs.sqlite"

_APPLICATION = int.from_bytes(b"Flux", "big")
_LOG_PAGES = 4000
_RESERVE_NAME = "reserve"
_RESERVE_BYTES = 20 << 20
# The check reads every page. In a larger file, damage is reported by the request that meets it.
_BYTES_WORTH_CHECKING = 256 << 20
_PAGES_WORTH_FREEING = 64
_SHRINK_STEP = 512

_SCHEMA = f"""
BEGIN;
-- Every change to every key. A row counts from `version` until `ended`, or until now if NULL.
CREATE TABLE changes (
    id INTEGER PRIMARY KEY, key TEXT NOT NULL, version INTEGER NOT NULL,
    kind INTEGER NOT NULL, ended INTEGER, data BLOB NOT NULL);
CREATE INDEX changes_by_key ON changes (key, version);
CREATE INDEX history ON changes (ended) WHERE ended IS NOT NULL;
CREATE INDEX links ON changes (key) WHERE kind = {Change.LINK:d} AND ended IS NULL;
-- For keys whose history was pruned, the oldest version that a watch can start from.
CREATE TABLE horizons (key TEXT PRIMARY KEY, version INTEGER NOT NULL) WITHOUT ROWID;
-- The latest version, unless the last row of `changes` has a later one. The highest id
-- of a job that was purged.
CREATE TABLE clock (version INTEGER NOT NULL, purged_job INTEGER NOT NULL);
INSERT INTO clock VALUES (0, 0);
CREATE TABLE namespaces (number INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL UNIQUE);
CREATE TABLE environments (digest TEXT PRIMARY KEY, text TEXT NOT NULL);
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY, phase INTEGER NOT NULL, position REAL NOT NULL,
    state INTEGER NOT NULL, result INTEGER NOT NULL, queue BLOB NOT NULL,
    environment TEXT, summary BLOB NOT NULL);
CREATE INDEX listing ON jobs (phase, position);
PRAGMA application_id = {_APPLICATION};
PRAGMA user_version = {FORMAT};
COMMIT;
"""
# Old releases of SQLite allow 999 variables in a statement.
_ROWS_PER_STATEMENT = 64


@cache
def _values(columns: int, rows: int) -> str:
    return ",".join([f"({','.join('?' * columns)})"] * rows)


class Database:
    def __init__(self, directory: str, temporary: bool) -> None:
        self._directory = directory
        self._path = os.path.join(directory, FILE_NAME)
        self._reserve = None if temporary else os.path.join(directory, _RESERVE_NAME)
        with suppress(FileExistsError):
            os.makedirs(directory, 0o700)
        if not (os.path.isdir(directory) and os.access(directory, os.W_OK)):
            raise OSError(errno.EACCES, f"{directory} is not a directory that can be written to")
        # SQLite would let everyone read the file, and it holds the jobs' environments.
        with suppress(FileExistsError):
            os.close(os.open(self._path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        try:
            self._connection = sqlite3.connect(
                self._path,
                timeout=0,
                isolation_level=None,
                check_same_thread=False,
                cached_statements=512,
            )
        except sqlite3.Error as error:
            raise self.error(error) from None
        self.execute = self._connection.execute
        try:
            self._prepare(temporary)
        except (sqlite3.Error, OSError) as error:
            self._connection.close()
            raise error if isinstance(error, OSError) else self.error(error) from None
        self._take_reserve()

    def _prepare(self, temporary: bool) -> None:
        # The exclusive lock keeps other instances out, and lets WAL do without shared memory,
        # which network file systems lack. It must come first.
        self.execute("PRAGMA locking_mode = EXCLUSIVE")
        found = self._check_format()
        if not found:
            self.execute("PRAGMA auto_vacuum = INCREMENTAL")
        # Either setting survives a killed process. Only a power cut tells them apart, and
        # nobody comes back for a temporary directory after one.
        self.execute(f"PRAGMA synchronous = {'OFF' if temporary else 'NORMAL'}")
        self.execute("PRAGMA journal_mode = WAL")
        self.execute(f"PRAGMA wal_autocheckpoint = {_LOG_PAGES}")
        self.execute(f"PRAGMA journal_size_limit = {_RESERVE_BYTES}")
        # Some builds overwrite what is deleted, which takes room in the log.
        self.execute("PRAGMA secure_delete = OFF")
        self.execute("PRAGMA temp_store = MEMORY")
        if not found:
            self._connection.executescript(_SCHEMA)
        elif os.path.getsize(self._path) <= _BYTES_WORTH_CHECKING:
            self._check_structure()

    def _check_structure(self) -> None:
        if (verdict := self.value("PRAGMA quick_check(1)")) != "ok":
            raise self.error(sqlite3.DatabaseError(f"malformed: {verdict.splitlines()[-1]}"))

    def _check_format(self) -> bool:
        """Whether the file holds a KVS already."""
        if not self.value("SELECT count(*) FROM sqlite_master"):
            return False
        if self.value("PRAGMA application_id") != _APPLICATION:
            raise OSError(errno.EINVAL, f"{self._path} was not written by Flux")
        if (found := self.value("PRAGMA user_version")) != FORMAT:
            problem = f"has format {found}, from a newer release; this one reads format {FORMAT}"
            raise OSError(errno.ENOTSUP, f"the state directory {self._directory} {problem}")
        return True

    def error(self, error: Exception) -> OSError:
        """SQLite's complaint, for a user. Python 3.10 gives only its text."""
        text = str(error)
        if "locked" in text:
            sentence = f"the state directory {self._directory} is in use by another instance"
            return OSError(errno.EBUSY, sentence)
        if "malformed" in text or "not a database" in text:
            return OSError(errno.EIO, f"{self._path} is damaged ({text}); restore or remove it")
        if "full" in text:
            advice = "free some space, or try 'flux job purge'"
            return OSError(errno.ENOSPC, f"the disk that holds {self._directory} is full; {advice}")
        return OSError(errno.EIO, f"the KVS cannot use {self._path}: {text}")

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

    def make_room(self, use_reserve: bool) -> None:
        """After a failed write: move the log into the file, if there is room for that."""
        if use_reserve:
            self._drop_reserve()
        with suppress(sqlite3.Error):
            self.execute("PRAGMA wal_checkpoint(RESTART)")

    def shrink(self) -> None:
        """Give free pages back to the file system, as far as it has room for the work."""
        with suppress(sqlite3.Error):
            if self.value("PRAGMA freelist_count") >= _PAGES_WORTH_FREEING:
                self.execute("PRAGMA wal_checkpoint(RESTART)")
                while self.value("PRAGMA freelist_count"):
                    # Only a script runs this pragma to its end.
                    self._connection.executescript(f"PRAGMA incremental_vacuum({_SHRINK_STEP})")
                    self.execute("PRAGMA wal_checkpoint(RESTART)")
                self.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        self._take_reserve()

    def _take_reserve(self) -> None:
        if not self._reserve:
            return
        try:
            with open(self._reserve, "ab") as file:
                room = file.tell() + shutil.disk_usage(self._directory).free
                if (wanted := min(_RESERVE_BYTES, room // 2)) > file.tell():
                    os.posix_fallocate(file.fileno(), 0, wanted)
        except OSError:
            self._drop_reserve()

    def _drop_reserve(self) -> None:
        if self._reserve:
            with suppress(OSError):
                os.unlink(self._reserve)

    def close(self) -> None:
        self._drop_reserve()
        self._connection.close()
