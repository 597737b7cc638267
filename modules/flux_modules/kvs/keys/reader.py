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

``kvs.version {namespace, at_least}`` gives ``{version}``, once the KVS has reached ``at_least``.
"""

import asyncio
import errno
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

from flux_common.errors import invalid, plain
from flux_common.module import LATER, Module, Request, request, stream
from flux_common.protocol.kvs import PRIMARY_NAMESPACE, Change
from flux_modules.kvs.keys import stored_keys
from flux_modules.kvs.keys.store import KeyStore
from flux_modules.kvs.keys.tree import Page
from flux_modules.kvs.storage.storage import Storage

_RESPONSE_BYTES = 1 << 18
# The subject of those who wait for any commit at all.
_EVERY_COMMIT = None


@dataclass(slots=True, eq=False)
class _Cursor:
    """How far one ``kvs.read`` has got. The storage thread moves it, while the reader waits."""

    keys: KeyStore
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
        tree, jobs = self.keys.tree, self.keys.jobs
        root = self.keys.root(self.namespace)
        if self.since is None:
            self.since = tree.version
        if not self.key:
            self._start(root, self.since)
        elif root != self.root:
            raise OSError(errno.ENOTSUP, "the namespace was removed")
        job_has_ended = self.jobid is not None and jobs.has_ended(self.jobid)
        tree.check_held(self.key, max(self.after, self.since))
        until = tree.version if self.watch else self.since
        page = tree.page(self.key, self.after, until)
        self.after = page.complete
        self.caught_up = page.complete == until
        self.finished = self.caught_up and (job_has_ended or not self.watch)
        for at, (version, kind, data) in enumerate(page.changes):
            if kind == Change.JOBSPEC:
                page.changes[at] = (version, Change.PUT, jobs.whole_jobspec(data))
        return page

    def _start(self, root: str, since: int) -> None:
        tree = self.keys.tree
        if not 0 <= since <= tree.version:
            raise invalid(f"there is no version {since}; the latest is {tree.version}")
        self.root, self.key = root, self.keys.resolve(root, self.name, follow=True)
        self.jobid = job[0] if (job := stored_keys.job_of(self.key)) else None
        kind = tree.kind(self.key)
        if kind is None and self.jobid is not None:
            self.keys.jobs.has_ended(self.jobid)  # It raises a better error for an unknown job.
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


class Readers:
    def __init__(self, module: Module, storage: Storage, keys: KeyStore) -> None:
        self._module = module
        self._storage = storage
        self._keys = keys
        self._cursors: set[_Cursor] = set()
        #: The latest version that has been committed.
        self.version = keys.tree.version
        #: By subject: a stored key, or the id of the job whose end also ends the watch.
        self.waiting: dict[Hashable, dict[asyncio.Event, None]] = {}
        #: Gets the job of a watch that has caught up, and may end the watch by raising.
        self.before_waiting: Callable[[int | None], None] = lambda _: None

    def committed(self, version: int, subjects: Iterable[Hashable]) -> None:
        """Wake those who wait for the subjects that a commit has changed."""
        self.version = version
        for subject in chain(subjects, [_EVERY_COMMIT]) if self.waiting else ():
            for changed in self.waiting.get(subject, ()):
                changed.set()

    def jobs_being_read(self) -> set[int | None]:
        return {cursor.jobid for cursor in self._cursors}

    @request("kvs.version")
    def _get_version(self, request: Request) -> Any:
        namespace = request.get("namespace", str, PRIMARY_NAMESPACE)
        waiting = self._await_version(request, namespace, request.get("at_least", int, 0))
        request.on_cancel = self._module.spawn(waiting).cancel
        return LATER

    async def _await_version(self, request: Request, namespace: str, wanted: int) -> None:
        try:
            await self._storage.read(partial(self._keys.root, namespace))
            while self.version < wanted:
                with self._watching([_EVERY_COMMIT]) as changed:
                    await changed.wait()
            request.reply({"version": self.version})
        except OSError as error:
            request.fail(error)

    @stream("kvs.read")
    async def _read(self, request: Request) -> AsyncIterator[dict[str, Any]]:
        since = request.get("since", int, None)
        cursor = _Cursor(
            self._keys,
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
            self._cursors.add(cursor)
            stack.callback(self._cursors.remove, cursor)
            page = await self._storage.read(cursor.advance)
            subjects = [s for s in (cursor.key, cursor.jobid) if s is not None and cursor.watch]
            changed = stack.enter_context(self._watching(subjects))
            if self.version > cursor.after:
                changed.set()  # A commit came between the first read and now.
            for response in _responses(page, cursor.since):
                yield response
            while not cursor.finished:
                page.changes.clear()
                if cursor.caught_up and not changed.is_set():
                    self.before_waiting(cursor.jobid)
                    await changed.wait()
                changed.clear()
                page = await self._storage.read(cursor.advance)
                if page.changes or cursor.finished:
                    for response in _responses(page, cursor.since):
                        yield response

    @contextmanager
    def _watching(self, subjects: Sequence[Hashable]) -> Iterator[asyncio.Event]:
        changed = asyncio.Event()
        for subject in subjects:
            self.waiting.setdefault(subject, {})[changed] = None
        try:
            yield changed
        finally:
            for subject in subjects:
                del self.waiting[subject][changed]
                if not self.waiting[subject]:
                    del self.waiting[subject]
