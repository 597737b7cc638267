"""``kvs.read``: one key's changes, as a stream. Getting and watching are both this.

Request: ``namespace``, ``key``, and optionally

    watch       go on with each later change
    since       the version to start from; by default the present one
    base        false leaves out the changes that make up the value at ``since``
    waitcreate  do not insist that the key exists

Each response has ``changes`` (each ``[version, kind, data]``), ``since``, and ``complete``: the
version up to which all changes have now been sent. A reader is only a cursor, so when it joins,
and how slowly it reads, change nothing in what it sees. A watch of a job's key ends with the job.
"""

import asyncio
import errno
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from flux._errors import invalid, plain
from flux._jobs.stored import Phase
from flux._kvs_protocol import Change
from flux._module import Request, stream
from flux_modules.kvs import keys
from flux_modules.kvs.storage import Storage
from flux_modules.kvs.tree import Page

_RESPONSE_BYTES = 1 << 18


@dataclass(slots=True)
class _Cursor:
    """Moved by the storage thread, while its reader waits."""

    storage: Storage
    key: str
    jobid: int | None
    watch: bool
    base: bool
    must_exist: bool
    since: int | None
    after: int | None = None
    caught_up: bool = False
    finished: bool = False

    def advance(self) -> Page:
        tree, jobs = self.storage.tree, self.storage.jobs
        sealed = self.jobid is not None and jobs.phase(self.jobid) == Phase.INACTIVE
        if self.since is None:
            self.since = tree.version
        if self.after is None:
            self._check_start(self.since)
            self.after = tree.value_start(self.key, self.since) if self.base else self.since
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

    def _check_start(self, since: int) -> None:
        tree = self.storage.tree
        if not 0 <= since <= tree.version:
            raise invalid(f"there is no version {since}; the latest is {tree.version}")
        if not tree.is_value(self.key):
            if tree.is_directory(self.key):
                raise plain(errno.EISDIR)
            if self.must_exist:
                raise plain(errno.ENOENT)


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


class Readers:
    def __init__(self, storage: Storage, resolve: Callable[[Request], str]) -> None:
        self._storage = storage
        self._resolve = resolve
        #: By stored key, and by the id of the job whose end also ends the watch.
        self.waiting: dict[Hashable, dict[asyncio.Event, None]] = {}

    def wake(self, subjects: Iterable[Hashable]) -> None:
        for subject in subjects:
            for changed in self.waiting.get(subject, ()):
                changed.set()

    @stream("kvs.read")
    async def _read(self, request: Request) -> AsyncIterator[dict[str, Any]]:
        key = self._resolve(request)
        job = keys.job_of(key)
        since = request.get("since", int, None)
        cursor = _Cursor(
            self._storage,
            key,
            job[0] if job else None,
            watch=request.get("watch", bool, False),
            base=request.get("base", bool, True),
            must_exist=since is None and not request.get("waitcreate", bool, False),
            since=since,
        )
        changed = asyncio.Event()
        subjects = [key, job[0]] if job else [key]
        for subject in subjects:
            self.waiting.setdefault(subject, {})[changed] = None
        try:
            first = True
            while not cursor.finished:
                if cursor.caught_up:
                    await changed.wait()
                    if self._resolve(request) != key:
                        raise OSError(errno.ENOTSUP, "the namespace was removed")
                changed.clear()
                page = await self._storage.read(cursor.advance)
                if page.changes or first or not cursor.watch:
                    for response in _responses(page, cursor.since):
                        yield response
                first = False
        finally:
            for subject in subjects:
                del self.waiting[subject][changed]
                if not self.waiting[subject]:
                    del self.waiting[subject]
