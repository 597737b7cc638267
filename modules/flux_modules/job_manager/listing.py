"""The ``job-list`` service (RFC 43). It reads the index in the KVS, so it shows what is committed.

job-list.list       {max_entries, attrs, since, constraint} -> {jobs}
job-list.stream     the same, a page at a time, for listings too long for one message
job-list.list-id    {id, attrs, state} -> {job}, once the job has reached ``state``
job-list.latest     {count} -> {ids}
job-list.job-stats  -> {tally: [[queue, state, result, count]]}
"""

from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from flux import constants
from flux._jobs.stored import Phase
from flux._module import LATER, Module, Request, request, stream
from flux._wire import loads
from flux_modules.job_manager import filters
from flux_modules.job_manager.filters import Summary
from flux_modules.job_manager.ledger import Batch
from flux_modules.job_manager.lifecycle import Lifecycle

_STATES_OF = {
    Phase.PENDING: constants.FLUX_JOB_STATE_PENDING,
    Phase.RUNNING: constants.FLUX_JOB_STATE_RUNNING,
    Phase.INACTIVE: constants.FLUX_JOB_STATE_INACTIVE,
}


def _chosen(summary: Summary, attrs: list[Any]) -> Summary:
    if "all" in attrs:
        return summary
    return {name: value for name, value in summary.items() if name in attrs or name == "id"}


class Listing:
    def __init__(self, module: Module, jobs: Lifecycle) -> None:
        self._module = module
        self._jobs = jobs
        self._waiters: dict[int, dict[Request, int]] = {}
        jobs.ledger.listeners.append(self._on_commit)

    @request("job-list.list")
    async def _list(self, request: Request) -> dict[str, Any]:
        return {"jobs": [job async for page in self._pages(request) for job in page["jobs"]]}

    @stream("job-list.stream")
    async def _pages(self, request: Request) -> AsyncIterator[dict[str, Any]]:
        wanted = filters.parse(request.get("constraint", dict, {}))
        attrs, since = request.get("attrs", list, ["all"]), request.get("since", float, 0.0)
        room = request.get("max_entries", int, 0) or constants.FLUX_JOBID_ANY
        # A job that moves on while we read would be met again in a later phase.
        met_active: set[int] = set()
        for phase in (phase for phase in Phase if _STATES_OF[phase] & wanted.states):
            after = None
            while room > 0:
                rows = await self._module.rpc(
                    "kvs.jobs-page", {"phase": phase.value, "after": after}
                )
                if phase == Phase.INACTIVE:
                    rows = [row for row in rows if -row[0] > since]
                if not rows:
                    break
                after = rows[-1][:2]
                summaries = (loads(data) for _, jobid, data in rows if jobid not in met_active)
                jobs = [_chosen(job, attrs) for job in summaries if wanted.matches(job)][:room]
                if phase != Phase.INACTIVE:
                    met_active.update(job["id"] for job in jobs)
                room -= len(jobs)
                if jobs:
                    yield {"jobs": jobs}

    @request("job-list.list-id")
    def _list_id(self, request: Request) -> Any:
        jobid, state = request.get("id", int), request.get("state", int, 0)
        request.get("attrs", list, [])
        job = self._jobs.active.get(jobid)
        if not job or job.stored_state >= state:
            return self._look_up(request, jobid)
        self._waiters.setdefault(jobid, {})[request] = min(state, constants.FLUX_JOB_STATE_INACTIVE)
        request.on_cancel = partial(self._forget, jobid, request)
        return LATER

    async def _look_up(self, request: Request, jobid: int) -> dict[str, Summary]:
        summary = loads(await self._module.rpc("kvs.jobs-summary", {"id": jobid}))
        return {"job": _chosen(summary, request.get("attrs", list, ["all"]))}

    @request("job-list.latest")
    async def _latest(self, request: Request) -> dict[str, list[int]]:
        return {
            "ids": await self._module.rpc("kvs.jobs-latest", {"count": request.get("count", int)})
        }

    @request("job-list.job-stats")
    async def _stats(self, _: Request) -> dict[str, Any]:
        rows = await self._module.rpc("kvs.jobs-tally")
        return {"tally": [(queue.decode(errors="surrogateescape"), *rest) for queue, *rest in rows]}

    def _forget(self, jobid: int, request: Request) -> None:
        del self._waiters[jobid][request]
        if not self._waiters[jobid]:
            del self._waiters[jobid]

    def _on_commit(self, batch: Batch) -> None:
        for job, entry in batch.items() if self._waiters else ():
            for waiter, state in list(self._waiters.get(job.id, {}).items()):
                if job.stored_state >= state:
                    self._forget(job.id, waiter)
                    waiter.reply(
                        {"job": _chosen(entry.summary, waiter.get("attrs", list, ["all"]))}
                    )
