"""Deletes the records of inactive jobs, on request or by the settings in ``[job-manager]``.

job-manager.purge  {age_limit, num_limit, ids, force} -> {count, inactive}

Without ``force`` it only counts. ``inactive`` is how many there were.
"""

import errno
import math
import syslog
from typing import Any

from flux._errors import describe, invalid
from flux._jobs import fluid
from flux._jobs.fields import Fields
from flux._jobs.stored import Phase
from flux._module import Module, Request, request
from flux_modules.job_manager.job import INACTIVE
from flux_modules.job_manager.lifecycle import Lifecycle

_PERIOD_SECONDS = 2.0
# A look reads the index of all the jobs that are kept, so many of them call for fewer looks.
_SECONDS_PER_JOB_KEPT = 0.0005
_JOBS_PER_COMMIT = 500


def _limits(config: Any) -> tuple[float, float]:
    table = Fields(config, "").within("job-manager")
    number = table.get("inactive-num-limit", int, -1)
    if number < 0 and "inactive-num-limit" in table.table:
        raise table.bad("inactive-num-limit", "cannot be negative")
    age = table.seconds("inactive-age-limit", 0.0)
    return age or math.inf, math.inf if number < 0 else number


class Purge:
    def __init__(self, module: Module, jobs: Lifecycle) -> None:
        self._module = module
        self._jobs = jobs
        self._complaint = ""
        _limits(dict(module.host.config))
        module.after(_PERIOD_SECONDS, self._look)

    @request("job-manager.purge")
    async def _purge(self, request: Request) -> dict[str, int]:
        age = request.get("age_limit", float, math.inf)
        number = request.get("num_limit", float, math.inf)
        if not (age >= 0 and number >= 0):
            raise invalid("a limit cannot be negative")
        if named := request.get("ids", list, []):
            doomed = list(dict.fromkeys(named))
            for jobid in doomed:
                await self._check_inactive(jobid)
            tally = await self._module.rpc("kvs.jobs-tally")
            inactive = sum(count for _, state, _, count in tally if state == INACTIVE)
        else:
            doomed, inactive = await self._past_limits(age, number)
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
        oldest = self._module.now() - age
        doomed, seen, after = [], 0, None
        page = {"phase": Phase.INACTIVE.value}
        while rows := await self._module.rpc("kvs.jobs-page", page | {"after": after}):
            after = rows[-1][:2]
            for position, jobid, _ in rows:
                seen += 1
                if seen > number or -position < oldest:
                    doomed.append(jobid)
        return doomed[::-1], seen

    async def _delete(self, ids: list[int]) -> None:
        for start in range(0, len(ids), _JOBS_PER_COMMIT):
            some = ids[start : start + _JOBS_PER_COMMIT]
            reply = await self._module.rpc("kvs.jobs-purge", {"ids": some})
            self._jobs.purged += reply["count"]

    def _look(self) -> None:
        self._module.spawn(self._obey_settings())

    async def _obey_settings(self) -> None:
        kept = 0
        try:
            limits = _limits(dict(self._module.host.config))
            if min(limits) < math.inf:
                doomed, inactive = await self._past_limits(*limits)
                kept = inactive - len(doomed)
                await self._delete(doomed)
        except OSError as error:
            if describe(error) != self._complaint:
                self._complaint = describe(error)
                self._module.log(syslog.LOG_ERR, f"could not purge jobs: {self._complaint}")
        self._module.after(_PERIOD_SECONDS + kept * _SECONDS_PER_JOB_KEPT, self._look)
