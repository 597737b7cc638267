"""Keeps jobs from being purged while somebody is about to read them.

A ``kvs.read`` protects its job by itself. Whoever needs several requests opens a hold before them.
"""

import math
from dataclasses import dataclass
from functools import partial

from flux_common.module import Request, request, stream
from flux_modules.kvs.jobs.index import JobIndex
from flux_modules.kvs.storage.storage import Storage


@dataclass(slots=True)
class _Hold:
    ids: set[int]
    #: Every job up to this id is held as well.
    up_to: float


def _ids(request: Request) -> list[int]:
    return [jobid for jobid in request.get("ids", list, []) if isinstance(jobid, int)]


class Holds:
    def __init__(self, storage: Storage, index: JobIndex) -> None:
        self._storage = storage
        self._index = index
        self._holds: dict[object, _Hold] = {}

    def unheld(self, ids: set[int]) -> list[int]:
        for hold in self._holds.values():
            ids = {jobid for jobid in ids - hold.ids if jobid > hold.up_to}
        return sorted(ids)

    @stream("kvs.jobs-hold")
    def _hold(self, request: Request) -> None:
        name = request.get("name", str, None) or request
        hold = _Hold(set(_ids(request)), math.inf if request.get("existing", bool, False) else -1)
        self._holds[name] = hold
        request.on_cancel = partial(self._holds.pop, name, None)
        if hold.up_to == math.inf:
            self._storage.read(partial(self._limit_to_existing, hold))

    def _limit_to_existing(self, hold: _Hold) -> None:
        hold.up_to = self._index.last_id()

    @request("kvs.jobs-hold-more")
    def _hold_more(self, request: Request) -> None:
        if hold := self._holds.get(request.get("name", str)):
            hold.ids.update(_ids(request))

    @request("kvs.jobs-release")
    def _release(self, request: Request) -> None:
        if hold := self._holds.get(request.get("name", str)):
            hold.ids.difference_update(_ids(request))
