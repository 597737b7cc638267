"""Keeps jobs from being purged while somebody reads them, or is about to.

A ``kvs.read`` holds its job by itself. Whoever needs several requests opens a hold before them:

    kvs.jobs-hold       {name, ids, existing}: a stream with no items. Until its caller cancels it
                        or goes away, it holds those ids, or all the jobs that exist now.
    kvs.jobs-hold-more  {name, ids} and
    kvs.jobs-release    {name, ids} change the hold of that name, if it is still open.

For the job manager:

    kvs.jobs-unheld     {ids} -> the ones that may be purged now
    kvs.jobs-fate       {id} -> its summary, or for a job that was purged lately, the part of its
                        summary that a dependency asks about
    kvs.jobs-explain    {id} -> the sentence for a job that is not stored
    kvs.jobs-horizon    -> the latest end of a purged job, or 0

A purge that follows ``jobs-unheld`` in the same turn is written before any later reader's first
read. So a reader learns at its very start that it came too late, or else gets everything.
"""

import math
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from flux_common.module import Request, request, stream
from flux_modules.kvs.jobs import purge
from flux_modules.kvs.storage.storage import Storage

_FATES_KEPT = 50_000


class Reader(Protocol):
    #: The job that it reads, if any.
    jobid: int | None


@dataclass(slots=True)
class _Hold:
    ids: set[int]
    #: Every job up to this id is held as well.
    up_to: float


def _ids(request: Request) -> list[int]:
    return [jobid for jobid in request.get("ids", list, []) if isinstance(jobid, int)]


class Holds:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._holds: dict[object, _Hold] = {}
        self._readers: dict[int, Reader] = {}
        self._fates: OrderedDict[int, bytes] = OrderedDict()

    @contextmanager
    def holding(self, reader: Reader) -> Iterator[None]:
        self._readers[id(reader)] = reader
        try:
            yield
        finally:
            del self._readers[id(reader)]

    @stream("kvs.jobs-hold")
    def _hold(self, request: Request) -> None:
        name = request.get("name", str, None) or request
        hold = _Hold(set(_ids(request)), math.inf if request.get("existing", bool, False) else -1)
        self._holds[name] = hold
        request.on_cancel = partial(self._holds.pop, name, None)
        if hold.up_to == math.inf:
            self._storage.read(partial(self._limit_to_existing, hold))

    def _limit_to_existing(self, hold: _Hold) -> None:
        hold.up_to = purge.last_job_id(self._storage.database)

    @request("kvs.jobs-hold-more")
    def _hold_more(self, request: Request) -> None:
        if hold := self._holds.get(request.get("name", str)):
            hold.ids.update(_ids(request))

    @request("kvs.jobs-release")
    def _release(self, request: Request) -> None:
        if hold := self._holds.get(request.get("name", str)):
            hold.ids.difference_update(_ids(request))

    @request("kvs.jobs-unheld")
    async def _unheld(self, request: Request) -> list[int]:
        ids = _ids(request)
        fates = await self._storage.read(partial(purge.fates, self._storage.jobs, ids))
        self._fates.update(fates)
        while len(self._fates) > _FATES_KEPT:
            self._fates.popitem(last=False)
        up_to = max((hold.up_to for hold in self._holds.values()), default=-1)
        free = {jobid for jobid in ids if jobid > up_to}
        free.difference_update(reader.jobid for reader in self._readers.values())
        for hold in self._holds.values():
            free -= free & hold.ids
        return [jobid for jobid in ids if jobid in free]

    @request("kvs.jobs-fate")
    async def _fate(self, request: Request) -> bytes:
        jobid = request.get("id", int)
        try:
            return await self._storage.read(partial(self._storage.jobs.summary, jobid))
        except FileNotFoundError:
            if jobid not in self._fates:
                raise
            return self._fates[jobid]

    @request("kvs.jobs-explain")
    async def _explain(self, request: Request) -> str:
        explain = partial(purge.why_missing, self._storage.database, request.get("id", int))
        return await self._storage.read(explain)

    @request("kvs.jobs-horizon")
    async def _horizon(self, _: Request) -> float:
        return await self._storage.read(partial(purge.horizon, self._storage.database))
