"""Deletes the records of inactive jobs, on request or by the settings in ``[job-manager]``.

job-manager.purge  {age_limit, num_limit, ids, force} -> {count, inactive, held}

Without ``force`` it only counts. ``inactive`` is how many there were. ``held`` is how many of
the chosen jobs were left because they are being read, or because a job that depends on them has
yet to leave DEPEND. The settings come back to those by themselves.
"""

import asyncio
import errno
import math
import syslog
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from flux_common.errors import describe, invalid
from flux_common.formats import fluid
from flux_common.formats.config.settings import purge_limits
from flux_common.module import Module, Request, request
from flux_modules.job_manager.job import DEPEND
from flux_modules.job_manager.lifecycle import Lifecycle

_PERIOD_SECONDS = 2.0
_JOBS_PER_COMMIT = 500


@contextmanager
def existing_jobs_held(module: Module) -> Iterator[None]:
    """None of the jobs that are stored now is purged meanwhile."""
    hold = {"existing": True}
    tag = module.call("kvs.jobs-hold", hold, lambda _: None, lambda _: None, streaming=True)
    try:
        yield
    finally:
        module.cancel(tag)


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
        count, held = len(doomed), 0
        if request.get("force", bool, False):
            count, held = await self._delete(doomed)
        return {"count": count, "inactive": inactive, "held": held}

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

    async def _delete(self, ids: list[int]) -> tuple[int, int]:
        """Returns how many were deleted, and how many were held."""
        parents = self._awaited_parents() if ids else set()
        free = [jobid for jobid in ids if jobid not in parents]
        count, held = 0, len(ids) - len(free)
        for start in range(0, len(free), _JOBS_PER_COMMIT):
            deleted, left = await self._delete_unheld(free[start : start + _JOBS_PER_COMMIT])
            count, held = count + deleted, held + left
        return count, held

    def _awaited_parents(self) -> set[int | None]:
        """Their fates would have to be looked up again after a restart."""
        waiting = (job for job in self._jobs.active.values() if job.stored_state <= DEPEND)
        return {dependency.parent for job in waiting for dependency in job.spec.dependencies}

    def _delete_unheld(self, ids: list[int]) -> "asyncio.Future[tuple[int, int]]":
        """With callbacks, so that no reader can begin between the question and the deletion."""
        done: asyncio.Future[tuple[int, int]] = self._module.host.loop.create_future()

        def delete(free: list[int]) -> None:
            on_reply = partial(deleted, len(ids) - len(free))
            if free:
                self._module.call("kvs.jobs-purge", {"ids": free}, on_reply, failed)
            else:
                on_reply({"count": 0})

        def deleted(held: int, reply: dict[str, int]) -> None:
            self._jobs.purged += reply["count"]
            if not done.done():
                done.set_result((reply["count"], held))

        def failed(error: OSError) -> None:
            if not done.done():
                done.set_exception(error)

        self._module.call("kvs.jobs-unheld", {"ids": ids}, delete, failed)
        return done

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
