"""``kvs.read``: one key's changes, as a stream. Getting and watching are both this.

Request: ``namespace``, ``key``, and optionally

    watch       go on with each later change
    since       the version to start from; by default the present one
    base        false leaves out the changes that make up the value at ``since``
    waitcreate  do not insist that the key exists

Each response has ``changes`` (each ``[version, kind, data]``), ``since``, and ``complete``: the
version up to which all changes have now been sent. A reader is only a cursor, so when it joins,
and how slowly it reads, change nothing in what it sees. A watch of a job's key ends with the job.
Links are followed once, at the start. A job is not purged while one of its keys is being read.
"""

import asyncio
import errno
from collections.abc import AsyncIterator, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from flux_common.errors import invalid, plain
from flux_common.formats.jobspec.stored import Phase
from flux_common.module import Request, stream
from flux_common.protocol.kvs import PRIMARY_NAMESPACE, Change
from flux_modules.kvs.jobs import purge
from flux_modules.kvs.jobs.holds import Holds
from flux_modules.kvs.keys import stored_keys
from flux_modules.kvs.keys.tree import Page
from flux_modules.kvs.storage.storage import Storage

_RESPONSE_BYTES = 1 << 18


@dataclass(slots=True)
class _Cursor:
    """Moved by the storage thread, while its reader waits."""

    storage: Storage
    namespace: str
    name: str
    watch: bool
    base: bool
    waitcreate: bool
    resumed: bool
    since: int | None
    #: The stored key that the name led to, and the job that it belongs to.
    key: str = ""
    jobid: int | None = None
    root: str = ""
    after: int = 0
    caught_up: bool = False
    finished: bool = False

    def advance(self) -> Page:
        tree, jobs = self.storage.tree, self.storage.jobs
        root = self.storage.names.root(self.namespace)
        if self.since is None:
            self.since = tree.version
        if not self.key:
            self._start(root, self.since)
        elif root != self.root:
            raise OSError(errno.ENOTSUP, "the namespace was removed")
        sealed = self.jobid is not None and self._phase(self.jobid) == Phase.INACTIVE
        tree.check_held(self.key, max(self.after, self.since))
        until = tree.version if self.watch else self.since
        page = tree.page(self.key, self.after, until)
        self.after = page.complete
        self.caught_up = page.complete == until
        self.finished = self.caught_up and (sealed or not self.watch)
        for at, (version, kind, data) in enumerate(page.changes):
            if kind == Change.JOBSPEC:
                page.changes[at] = (version, Change.PUT, jobs.whole_jobspec(data))
        return page

    def _phase(self, jobid: int) -> Phase:
        try:
            return self.storage.jobs.phase(jobid)
        except FileNotFoundError:
            raise OSError(errno.ENOENT, purge.why_missing(self.storage.database, jobid)) from None

    def _start(self, root: str, since: int) -> None:
        tree = self.storage.tree
        if not 0 <= since <= tree.version:
            raise invalid(f"there is no version {since}; the latest is {tree.version}")
        self.root, self.key = root, self.storage.names.resolve(root, self.name, follow=True)
        self.jobid = job[0] if (job := stored_keys.job_of(self.key)) else None
        kind = tree.kind(self.key)
        if kind is None and self.jobid is not None:
            self._phase(self.jobid)  # An unknown job is the better explanation.
        if kind == Change.MKDIR and not self.resumed:
            raise plain(errno.EISDIR)
        if kind is None and not (self.resumed or self.waitcreate):
            raise plain(errno.ENOENT)
        self.after = tree.value_start(self.key, since) if self.base else since


def _job_named(namespace: str, name: str) -> int | None:
    """The job that a key is in, unless a link leads there. It is held before the first read."""
    root = stored_keys.builtin_root(namespace)
    return job[0] if root and (job := stored_keys.job_of(f"{root}.{name}")) else None


def _responses(page: Page, since: int | None) -> Iterator[dict[str, Any]]:
    changes: list[tuple[int, int, bytes]] = []
    size = 0
    for version, kind, data in page.changes:
        for start in range(0, len(data) or 1, _RESPONSE_BYTES):
            if size >= _RESPONSE_BYTES:
                yield {"changes": changes, "since": since, "complete": version - 1}
                changes, size = [], 0
            piece = data[start : start + _RESPONSE_BYTES]
            changes.append((version, int(Change.APPEND if start else kind), piece))
            size += len(piece)
    yield {"changes": changes, "since": since, "complete": page.complete}


class Readers(Holds):
    def __init__(self, storage: Storage) -> None:
        super().__init__(storage)
        #: The latest version that has been committed.
        self.version = storage.tree.version
        #: By stored key, and by the id of the job whose end also ends the watch.
        self.waiting: dict[Hashable, dict[asyncio.Event, None]] = {}

    def wake(self, subjects: Iterable[Hashable]) -> None:
        for subject in subjects if self.waiting else ():
            for changed in self.waiting.get(subject, ()):
                changed.set()

    @stream("kvs.read")
    async def _read(self, request: Request) -> AsyncIterator[dict[str, Any]]:
        since = request.get("since", int, None)
        cursor = _Cursor(
            self._storage,
            request.get("namespace", str, PRIMARY_NAMESPACE),
            request.get("key", str),
            watch=request.get("watch", bool, False),
            base=request.get("base", bool, True),
            waitcreate=request.get("waitcreate", bool, False),
            resumed=since is not None,
            since=since,
        )
        cursor.jobid = _job_named(cursor.namespace, cursor.name)
        with ExitStack() as stack:
            stack.enter_context(self.holding(cursor))
            page = await self._storage.read(cursor.advance)
            changed = stack.enter_context(self._watching(cursor))
            for response in _responses(page, cursor.since):
                yield response
            while not cursor.finished:
                page.changes.clear()
                if cursor.caught_up:
                    await changed.wait()
                changed.clear()
                page = await self._storage.read(cursor.advance)
                if page.changes or cursor.finished:
                    for response in _responses(page, cursor.since):
                        yield response

    @contextmanager
    def _watching(self, cursor: _Cursor) -> Iterator[asyncio.Event]:
        changed = asyncio.Event()
        if self.version > cursor.after:
            changed.set()  # A commit came between the first read and now.
        subjects = [s for s in (cursor.key, cursor.jobid) if s is not None and cursor.watch]
        for subject in subjects:
            self.waiting.setdefault(subject, {})[changed] = None
        try:
            yield changed
        finally:
            for subject in subjects:
                del self.waiting[subject][changed]
                if not self.waiting[subject]:
                    del self.waiting[subject]
