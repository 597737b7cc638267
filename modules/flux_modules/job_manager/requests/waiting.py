"""Waitable jobs, whose results are each collected once, as with wait(2).

``job-manager.wait {id}`` gives ``{id, success, errstr}``; without an id, that of any such job.
In a served instance, a result that nobody has collected is still there for the next leader.
"""

import errno
import os
import signal
from collections import OrderedDict
from functools import partial
from typing import Any

from flux_common import constants
from flux_common.module import LATER, Module, Request, request
from flux_common.protocol.job_records import GetMarks
from flux_common.protocol.wire import loads
from flux_modules.job_manager.job import INACTIVE, Context
from flux_modules.job_manager.ledger import Batch
from flux_modules.job_manager.lifecycle import UNCOLLECTED, Lifecycle
from flux_modules.job_manager.parking import Parking
from flux_modules.job_manager.stored_jobs import ask_kvs, stored_summary


def _problem(summary: Context) -> str:
    status = summary.get("waitstatus", 0)
    if summary.get("exception_severity") == 0:
        return f"Fatal exception type={summary['exception_type']} {summary['exception_note']}"
    if os.WIFSIGNALED(status):
        return f"task(s) {signal.strsignal(min(os.WTERMSIG(status), signal.NSIG - 1))}"
    return f"task(s) exited with exit code {os.WEXITSTATUS(status)}" if status else ""


class WaitableJobs:
    def __init__(self, jobs: Lifecycle, parking: Parking) -> None:
        #: Active waitable jobs, and for each the request that waits for it by its id.
        self._active: dict[int, Request | None] = {
            job.id: None for job in jobs.active.values() if job.flags & constants.FLUX_JOB_WAITABLE
        }
        self._claimed = 0
        #: What went wrong with each job that nobody has waited for yet, or "".
        self._ended: OrderedDict[int, str] = OrderedDict()
        self._waiting_for_any: OrderedDict[Request, None] = OrderedDict()
        self._parking = parking
        self._ledger = jobs.ledger
        self._has_marks = False
        jobs.ledger.listeners.append(self._on_commit)
        parking.listeners.append(self._refuse_parked)

    async def restore(self, module: Module) -> None:
        """Take up the results that earlier leaders held, and keep marks from now on."""
        self._has_marks = True
        marks = await ask_kvs(module, GetMarks())
        for name in sorted((name for name in marks if name.startswith(UNCOLLECTED)), key=marks.get):
            jobid = int(name.removeprefix(UNCOLLECTED))
            try:
                self._ended[jobid] = _problem(loads(await stored_summary(module, jobid)))
            except FileNotFoundError:
                self._forget(jobid)  # It has been purged.

    def _collect(self, jobid: int, problem: str) -> dict[str, Any]:
        if self._has_marks:
            self._forget(jobid)
        return {"id": jobid, "success": not problem, "errstr": problem}

    def _forget(self, jobid: int) -> None:
        self._ledger.mark({f"{UNCOLLECTED}{jobid}": None})
        self._ledger.when_committed(lambda: None)

    @request("job-manager.wait")
    def _wait(self, request: Request) -> Any:
        jobid = request.get("id", int, constants.FLUX_JOBID_ANY)
        if jobid == constants.FLUX_JOBID_ANY:
            if self._ended:
                return self._collect(*self._ended.popitem(last=False))
            self._waiting_for_any[request] = None
            request.on_cancel = partial(self._waiting_for_any.pop, request)
        elif jobid in self._ended:
            return self._collect(jobid, self._ended.pop(jobid))
        elif jobid not in self._active:
            raise OSError(errno.ECHILD, "invalid job id, or job may be inactive and not waitable")
        elif self._active[jobid]:
            raise OSError(errno.EEXIST, "job id already has a waiter")
        else:
            self._active[jobid] = request
            self._claimed += 1
            request.on_cancel = partial(self._give_up, jobid)
        self._refuse_surplus()
        self._parking.review_soon()
        return LATER

    def _give_up(self, jobid: int) -> None:
        self._active[jobid] = None
        self._claimed -= 1

    def _refuse_surplus(self) -> None:
        while len(self._waiting_for_any) > len(self._active) - self._claimed:
            surplus, _ = self._waiting_for_any.popitem()
            surplus.fail(OSError(errno.ECHILD, "there are no more waitable jobs"))

    def _refuse_parked(self) -> None:
        parking, may_end = self._parking, 0
        for jobid, waiter in self._active.items():
            if jobid not in parking.parked:
                may_end += not waiter
            elif waiter:
                self._give_up(jobid)
                waiter.fail(parking.error())
        while len(self._waiting_for_any) > may_end:
            self._waiting_for_any.popitem()[0].fail(parking.error())

    def _on_commit(self, batch: Batch) -> None:
        for job, entry in batch.items():
            if not (job.flags & constants.FLUX_JOB_WAITABLE and entry.events):
                continue
            if job.stored_state != INACTIVE:
                self._active.setdefault(job.id, None)
            elif waiter := self._active.pop(job.id, None):
                self._claimed -= 1
                waiter.reply(self._collect(job.id, _problem(entry.summary)))
            elif self._waiting_for_any:
                waiter, _ = self._waiting_for_any.popitem(last=False)
                waiter.reply(self._collect(job.id, _problem(entry.summary)))
            else:
                self._ended[job.id] = _problem(entry.summary)
