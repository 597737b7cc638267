"""The KVS's requests. It runs on rank 0 alone, so every rank sees every commit at once.

For users, each with a ``namespace``:

    kvs.commit   {changes: [[key, kind, data]], sync} -> {version}
    kvs.read     see ``reader``
    kvs.lookup   {key, follow, start} -> {kind, target, entries: {name: kind}, more}. There are
                 entries only if ``start`` is given: "" at first, and then the last ``more``.
    kvs.version  {at_least} -> {version}
    kvs.namespace-create, -remove {name}; kvs.namespace-list -> {names}

For ``flux job why``:

    kvs.trouble  {id} -> {records: why job records cannot be stored, full: that the disk is full,
                 dropped: whether this job has lost output}. The sentences may be empty.

For the job manager: ``kvs.record`` commits rows, summaries and environments together,
``kvs.jobs-purge`` deletes jobs for good, and the other ``kvs.jobs-*`` read the index. A record
that could not be stored on any disk fails with EPROTO.
"""

import asyncio
import errno
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, TypeVar

from flux_common.errors import describe, plain
from flux_common.module import LATER, Module, Request, request
from flux_common.protocol.kvs import PRIMARY_NAMESPACE, Change
from flux_modules.kvs.jobs import purge
from flux_modules.kvs.jobs.records import Record, output_key
from flux_modules.kvs.keys import commits, stored_keys
from flux_modules.kvs.keys.reader import Readers
from flux_modules.kvs.storage.reserve import Need
from flux_modules.kvs.storage.storage import Storage, Write, deletion

T = TypeVar("T")

# Other modules keep these. Queues must be stopped, and nodes drained, on a full disk too.
_INSTANCE_KEYS = ("checkpoint.queues", "checkpoint.drained", "resource.R")
# What one change of a commit takes in memory, besides its key and its data.
_CHANGE_BYTES = 256


class Kvs(Module):
    async def start(self, args: list[str]) -> None:
        self._storage = storage = Storage(self)
        await super().start(args)
        named = self.host.attrs.get("statedir")
        await storage.open(named or self.host.attrs["rundir"], temporary=not named)
        self._version_waiters: dict[asyncio.Event, int] = {}
        self._gaps: dict[str, bool] = {}
        self._why_records_wait = ""
        self._readers = Readers(storage)
        self.serve(self._readers)

    async def stop(self) -> None:
        await self._storage.close()

    def stats(self) -> dict[str, Any]:
        return {
            "version": self._readers.version,
            "transactions": self._storage.transactions,
            "backlog": self._storage.backlog,
            "watched_keys": sum(isinstance(subject, str) for subject in self._readers.waiting),
        }

    def _committed(self, version: int, changed: Iterable[Hashable]) -> None:
        self._readers.version = version
        self._readers.wake(changed)
        for reached, wanted in self._version_waiters.items():
            if wanted <= version:
                reached.set()

    @request("kvs.commit")
    def _commit(self, request: Request) -> Any:
        namespace, storage = request.get("namespace", str, PRIMARY_NAMESPACE), self._storage
        changes = [commits.parse(change) for change in request.get("changes", list)]
        sync = request.get("sync", bool, False)

        def written(result: tuple[int, set[str]]) -> None:
            self._committed(*result)
            if sync:
                self.spawn(self._reply_when_synced(request, result[0]))
            else:
                request.reply({"version": result[0]})

        def need() -> Need:
            ours = namespace == PRIMARY_NAMESPACE and all(c[0] in _INSTANCE_KEYS for c in changes)
            return Need.DELETION if frees else Need.RECORDS if ours else Need.DATA

        frees = bool(changes) and all(change[1] == Change.UNLINK for change in changes)
        size = sum([len(key) + len(data) + _CHANGE_BYTES for key, _, data in changes])
        write = partial(commits.commit, storage, namespace, changes)
        storage.write(Write(write, written, request.fail, need, size, frees))
        return LATER

    async def _reply_when_synced(self, request: Request, version: int) -> None:
        try:
            await self._storage.read(self._storage.database.sync)
        except OSError as error:
            request.fail(error)
        request.reply({"version": version})

    @request("kvs.lookup")
    async def _lookup(self, request: Request) -> dict[str, Any]:
        namespace, name = request.get("namespace", str, PRIMARY_NAMESPACE), request.get("key", str)
        follow, start = request.get("follow", bool, True), request.get("start", str, None)
        names, tree = self._storage.names, self._storage.tree
        stored_keys.check_name(start or "", "start")

        def read() -> dict[str, Any]:
            root = names.root(namespace)
            key = names.resolve(root, name, follow)
            if (kind := Change.MKDIR if key == root else tree.kind(key)) is None:
                raise plain(errno.ENOENT)
            found: dict[str, Any] = {"kind": int(kind)}
            if link := tree.link_among([key]):
                found["target"] = link[1].encode()
            if kind == Change.MKDIR and start is not None:
                entries, found["more"] = tree.entries(key, start)
                found["entries"] = {entry: int(its) for entry, its in entries.items()}
            return found

        return await self._storage.read(read)

    @request("kvs.version")
    def _get_version(self, request: Request) -> Any:
        namespace = request.get("namespace", str, PRIMARY_NAMESPACE)
        wanted = request.get("at_least", int, 0)
        request.on_cancel = self.spawn(self._await_version(request, namespace, wanted)).cancel
        return LATER

    async def _await_version(self, request: Request, namespace: str, wanted: int) -> None:
        reached = asyncio.Event()
        self._version_waiters[reached] = wanted
        try:
            await self._storage.read(partial(self._storage.names.root, namespace))
            if self._readers.version < wanted:
                await reached.wait()
            request.reply({"version": self._readers.version})
        except OSError as error:
            request.fail(error)
        finally:
            del self._version_waiters[reached]

    @request("kvs.namespace-create")
    def _create_namespace(self, request: Request) -> Any:
        create = partial(self._storage.names.create, request.get("name", str))
        self._storage.write(Write(create, request.reply, request.fail))
        return LATER

    @request("kvs.namespace-remove")
    def _remove_namespace(self, request: Request) -> Any:
        def written(version: int) -> None:
            self._committed(version, self._readers.waiting)
            request.reply()

        remove = partial(self._storage.names.remove, request.get("name", str))
        self._storage.write(deletion(remove, written, request.fail))
        return LATER

    @request("kvs.namespace-list")
    async def _list_namespaces(self, _: Request) -> dict[str, list[str]]:
        return {"names": await self._storage.read(self._storage.names.namespaces)}

    @request("kvs.record")
    def _record(self, request: Request) -> Any:
        rows, jobs = request.get("rows", list), request.get("jobs", list)
        record = Record(self._storage, self._gaps, rows, jobs, request.get("environments", list))

        def written(version: int) -> None:
            request.reply()  # First, or a fault below would have it stored a second time.
            self._why_records_wait = ""
            self._gaps |= record.new_gaps
            self._committed(version, record.changed())

        def failed(error: OSError) -> None:
            request.fail(error)
            # The job manager does not try a submission again, nor what is at fault itself.
            if error.errno != errno.EPROTO and record.need() is Need.RECORDS:
                self._why_records_wait = describe(error)

        write = Write(record.write, written, failed, record.need, record.size, small=record.small)
        self._storage.record(write)
        return LATER

    @request("kvs.trouble")
    def _trouble(self, request: Request) -> dict[str, Any]:
        database = self._storage.database
        return {
            "records": self._why_records_wait,
            "full": describe(database.no_room()) if database.full else "",
            "dropped": output_key(request.get("id", int)) in self._gaps,
        }

    def _read_jobs(self, run: Callable[[], T]) -> "asyncio.Future[T]":
        """No commit of a user's changes the index of jobs, so none is waited for."""
        return self._storage.read(run, ahead=True)

    @request("kvs.jobs-summary")
    async def _job_summary(self, request: Request) -> bytes:
        return await self._read_jobs(partial(self._storage.jobs.summary, request.get("id", int)))

    @request("kvs.jobs-page")
    async def _job_page(self, request: Request) -> list[Any]:
        phase, after = request.get("phase", int), request.get("after", tuple, None)
        where = request.get("where", dict, None)
        return await self._read_jobs(partial(self._storage.jobs.page, phase, after, where))

    @request("kvs.jobs-latest")
    async def _latest_jobs(self, request: Request) -> list[int]:
        return await self._read_jobs(partial(self._storage.jobs.latest, request.get("count", int)))

    @request("kvs.jobs-tally")
    async def _job_tally(self, _: Request) -> list[Any]:
        return await self._read_jobs(self._storage.jobs.tally)

    @request("kvs.jobs-records")
    async def _job_records(self, request: Request) -> dict[str, Any]:
        return await self._read_jobs(partial(self._storage.jobs.records, request.get("ids", list)))

    @request("kvs.jobs-past-limits")
    async def _jobs_past_limits(self, request: Request) -> tuple[list[int], int]:
        limits = request.get("keep", float), request.get("ended_before", float)
        return await self._read_jobs(partial(purge.past_limits, self._storage.database, *limits))

    @request("kvs.jobs-purge")
    def _purge_jobs(self, request: Request) -> Any:
        ids, storage = request.get("ids", list), self._storage

        def write() -> tuple[int, int]:
            count = purge.delete_jobs(storage.database, storage.tree, ids)
            return storage.tree.version, count

        def written(result: tuple[int, int]) -> None:
            self._committed(result[0], ids)
            request.reply({"count": result[1]})
            for jobid in ids if self._gaps else ():
                self._gaps.pop(output_key(jobid), None)

        # With the records, so that no read of the index can pass a purge that came before it.
        storage.record(deletion(write, written, request.fail))
        return LATER

    @request("kvs.jobs-last-id")
    async def _last_job_id(self, _: Request) -> int:
        return await self._read_jobs(partial(purge.last_job_id, self._storage.database))
