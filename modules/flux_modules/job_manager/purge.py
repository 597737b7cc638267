"""Deletes the records of inactive jobs, on request or by the settings in ``[job-manager]``.

job-manager.purge  {age_limit, num_limit, ids, force} -> {count, inactive}

Without ``force`` it only counts. ``inactive`` is how many there were.
"""

import errno
import math
import syslog

from flux._errors import describe, invalid
from flux._jobs import fluid
from flux._jobs.settings import purge_limits
from flux._module import Module, Request, request
from flux_modules.job_manager.lifecycle import Lifecycle

_PERIOD_SECONDS = 2.0
_JOBS_PER_COMMIT = 500


class Purge:
    def __init__(self, module: Module, jobs: Lifecycle) -> None:
        self._module = module
        self._jobs = jobs
        self._complaint = ""
        module.after(_PERIOD_SECONDS, self._look)

    @request("job-manager.purge")
    async def _purge(self, request: Request) -> dict[str, int]:
        age = request.get("age_limit", float, math.inf)
        number = request.get("num_limit", float, math.inf)
        if not (age >= 0 and number >= 0):
            raise invalid("a limit cannot be negative")
        doomed, inactive = await self._past_limits(age, number)
        if named := request.get("ids", list, []):
            for jobid in named:
                await self._check_inactive(jobid)
            doomed = list(dict.fromkeys(named))
        if request.get("force", bool, False):
            await self._delete(doomed)
        return {"count": len(doomed), "inactive": inactive}

    async def _check_inactive(self, jobid: int) -> None:
        try:
            await self._module.rpc("kvs.jobs-summary", {"id": jobid})
        except FileNotFoundError:
            raise OSError(errno.ENOENT, f"{fluid.f58(jobid, False)}: id not found") from None
        if jobid in self._jobs.active:
            raise invalid(f"{fluid.f58(jobid, False)}: cannot purge active job")

    async def _past_limits(self, age: float, number: float) -> tuple[list[int], int]:
        """The jobs to delete, the oldest first, and how many inactive ones there are."""
        limits = {"keep": number, "ended_before": self._module.now() - age}
        doomed, inactive = await self._module.rpc("kvs.jobs-past-limits", limits)
        return doomed, inactive

    async def _delete(self, ids: list[int]) -> None:
        for start in range(0, len(ids), _JOBS_PER_COMMIT):
            some = ids[start : start + _JOBS_PER_COMMIT]
            reply = await self._module.rpc("kvs.jobs-purge", {"ids": some})
            self._jobs.purged += reply["count"]

    def _look(self) -> None:
        self._module.spawn(self._obey_settings())

    async def _obey_settings(self) -> None:
        try:
            limits = purge_limits(self._module.host.config)
            if min(limits) < math.inf:
                doomed, _ = await self._past_limits(*limits)
                await self._delete(doomed)
        except OSError as error:
            if describe(error) != self._complaint:
                self._complaint = describe(error)
                self._module.log(syslog.LOG_ERR, f"could not purge jobs: {self._complaint}")
        self._module.after(_PERIOD_SECONDS, self._look)
