"""The KVS's requests. It runs on rank 0 alone, so every rank sees every commit at once.

For users:

    kvs.commit   {namespace, changes: [[key, kind, data]], sync} -> {version}
    kvs.read     see ``reader``
    kvs.list     {namespace, key} -> {entries: {name: is a directory}}, or None for a value
    kvs.version  {at_least} -> {version}
    kvs.namespace-create, -remove {name}; kvs.namespace-list -> {names}

For the job manager: ``kvs.record`` commits rows, summaries and environments together, and
``kvs.jobs-*`` read the index.
"""

import errno
from collections.abc import Hashable, Iterable
from functools import partial
from typing import Any

from flux._errors import invalid, plain
from flux._jobs.stored import Phase
from flux._kvs_protocol import PRIMARY_NAMESPACE, Change
from flux._module import LATER, Module, Request, request
from flux_modules.kvs import keys
from flux_modules.kvs.reader import Readers
from flux_modules.kvs.storage import Storage

_USER_CHANGES = (Change.PUT, Change.APPEND, Change.UNLINK, Change.MKDIR)


class Kvs(Module):
    async def start(self, args: list[str]) -> None:
        self._storage = storage = Storage(self)
        await super().start(args)
        named = self.host.attrs.get("statedir")
        await storage.open(named or self.host.attrs["rundir"], temporary=not named)
        self._version = storage.tree.version
        self._version_waiters: dict[Request, int] = {}
        self._namespaces: dict[str, int] = await storage.read(
            lambda: dict(storage.database.execute("SELECT name, number FROM namespaces"))
        )
        self._readers = Readers(storage, self._resolve)
        self.serve(self._readers)

    async def stop(self) -> None:
        await self._storage.close()

    def stats(self) -> dict[str, Any]:
        watched = sum(isinstance(subject, str) for subject in self._readers.waiting)
        return {
            "version": self._version,
            "transactions": self._storage.transactions,
            "watched_keys": watched,
        }

    def _root(self, request: Request) -> str:
        return keys.root_of(request.get("namespace", str, PRIMARY_NAMESPACE), self._namespaces)

    def _resolve(self, request: Request) -> str:
        return keys.join(self._root(request), request.get("key", str))

    def _committed(self, version: int, changed: Iterable[Hashable]) -> None:
        self._version = version
        if self._readers.waiting:
            self._readers.wake(changed)
        for waiter in [w for w, wanted in self._version_waiters.items() if wanted <= version]:
            del self._version_waiters[waiter]
            waiter.reply({"version": version})

    @request("kvs.commit")
    def _commit(self, request: Request) -> Any:
        root, storage = self._root(request), self._storage
        changes = [_parse_change(root, change) for change in request.get("changes", list)]
        sync = request.get("sync", bool, False)

        def write() -> tuple[set[str], int]:
            for key, _, _ in changes:
                storage.jobs.check_writable(key)
            return storage.tree.commit(changes), storage.tree.version

        def written(result: tuple[set[str], int]) -> None:
            self._committed(result[1], result[0])
            if sync:
                self.spawn(self._reply_when_synced(request, result[1]))
            else:
                request.reply({"version": result[1]})

        storage.write(write, written, request.fail)
        return LATER

    async def _reply_when_synced(self, request: Request, version: int) -> None:
        try:
            await self._storage.read(self._storage.database.sync)
        except OSError as error:
            request.fail(error)
        request.reply({"version": version})

    @request("kvs.list")
    async def _list(self, request: Request) -> dict[str, Any]:
        key, tree = self._resolve(request), self._storage.tree
        is_root = key == self._root(request)

        def read() -> dict[str, bool] | None:
            if tree.is_value(key):
                return None
            if not is_root and not tree.is_directory(key):
                raise plain(errno.ENOENT)
            return tree.entries(key)

        return {"entries": await self._storage.read(read)}

    @request("kvs.version")
    def _get_version(self, request: Request) -> Any:
        self._root(request)
        wanted = request.get("at_least", int, 0)
        if wanted <= self._version:
            return {"version": self._version}
        self._version_waiters[request] = wanted
        request.on_cancel = partial(self._version_waiters.pop, request)
        return LATER

    @request("kvs.namespace-create")
    def _create_namespace(self, request: Request) -> Any:
        name, database = request.get("name", str), self._storage.database
        keys.check_name(name, "namespace")

        def write() -> int:
            if keys.is_builtin(name) or database.value(
                "SELECT 1 FROM namespaces WHERE name = ?", name
            ):
                raise plain(errno.EEXIST)
            return (
                database.execute("INSERT INTO namespaces (name) VALUES (?)", (name,)).lastrowid or 0
            )

        def written(number: int) -> None:
            self._namespaces[name] = number
            request.reply()

        self._storage.write(write, written, request.fail)
        return LATER

    @request("kvs.namespace-remove")
    def _remove_namespace(self, request: Request) -> Any:
        name, storage = request.get("name", str), self._storage
        if keys.is_builtin(name):
            raise OSError(errno.ENOTSUP, f"the namespace {name} cannot be removed")
        root = keys.root_of(name, self._namespaces)
        # Forgotten now, so that no commit can follow the removal into storage.
        number = self._namespaces.pop(name)

        def write() -> int:
            storage.database.execute("DELETE FROM namespaces WHERE number = ?", (number,))
            storage.tree.commit([(root, Change.UNLINK, b"")])
            return storage.tree.version

        def written(version: int) -> None:
            self._committed(version, list(self._readers.waiting))
            request.reply()

        def failed(error: OSError) -> None:
            self._namespaces[name] = number
            request.fail(error)

        storage.write(write, written, failed)
        return LATER

    @request("kvs.namespace-list")
    def _list_namespaces(self, _: Request) -> dict[str, list[str]]:
        return {"names": [*self._namespaces, PRIMARY_NAMESPACE]}

    @request("kvs.record")
    def _record(self, request: Request) -> Any:
        rows, jobs = request.get("rows", list), request.get("jobs", list)
        environments, storage = request.get("environments", list), self._storage

        def write() -> int:
            storage.tree.record(rows, keys.PRIMARY)
            storage.jobs.record(jobs, environments)
            return storage.tree.version

        def changed() -> Iterable[Hashable]:
            yield from (f"{keys.PRIMARY}.{row[0]}" for row in rows)
            yield from (job[0] for job in jobs if job[1] == Phase.INACTIVE)

        def written(version: int) -> None:
            self._committed(version, changed())
            request.reply()

        storage.write(write, written, request.fail)
        return LATER

    @request("kvs.jobs-summary")
    async def _job_summary(self, request: Request) -> bytes:
        return await self._storage.read(partial(self._storage.jobs.summary, request.get("id", int)))

    @request("kvs.jobs-page")
    async def _job_page(self, request: Request) -> list[Any]:
        phase, after = request.get("phase", int), request.get("after", tuple, None)
        return await self._storage.read(partial(self._storage.jobs.page, phase, after))

    @request("kvs.jobs-latest")
    async def _latest_jobs(self, request: Request) -> list[int]:
        return await self._storage.read(
            partial(self._storage.jobs.latest, request.get("count", int))
        )

    @request("kvs.jobs-tally")
    async def _job_tally(self, _: Request) -> list[Any]:
        return await self._storage.read(self._storage.jobs.tally)

    @request("kvs.jobs-records")
    async def _job_records(self, request: Request) -> dict[str, Any]:
        return await self._storage.read(
            partial(self._storage.jobs.records, request.get("ids", list))
        )


def _parse_change(root: str, change: Any) -> tuple[str, Change, bytes]:
    match change:
        case [str(key), int(kind), bytes(data)] if kind in _USER_CHANGES:
            if (stored := keys.join(root, key)) == root:
                raise invalid("the root of a namespace cannot be written")
            return stored, Change(kind), data
    raise OSError(errno.EPROTO, "a change must be [key, kind, data]")
