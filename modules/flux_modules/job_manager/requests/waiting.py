"""Waitable jobs, whose results are each collected once, as with wait(2).

``job-manager.wait {id}`` gives ``{id, success, errstr}``; without an id, that of any such job.
"""

import errno
import os
import signal
from collections import OrderedDict
from functools import partial
from typing import Any

from flux_common import constants
from flux_common.module import LATER, Request, request
from flux_modules.job_manager.job import INACTIVE, Job
from flux_modules.job_manager.ledger import Batch
from flux_modules.job_manager.lifecycle import Lifecycle


def _outcome(jobid: int, problem: str) -> dict[str, Any]:
    return {"id": jobid, "success": not problem, "errstr": problem}


def _problem(job: Job) -> str:
    status = job.status or 0
    if fatal := job.fatal_exception:
        return f"Fatal exception type={fatal['type']} {fatal['note']}"
    if os.WIFSIGNALED(status):
        return f"task(s) {signal.strsignal(min(os.WTERMSIG(status), signal.NSIG - 1))}"
    return f"task(s) exited with exit code {os.WEXITSTATUS(status)}" if status else ""


class WaitableJobs:
    def __init__(self, jobs: Lifecycle) -> None:
        #: Active waitable jobs, and for each the request that waits for it by its id.
        self._active: dict[int, Request | None] = {
            job.id: None for job in jobs.active.values() if job.flags & constants.FLUX_JOB_WAITABLE
        }
        self._claimed = 0
        #: What went wrong with each job that nobody has waited for yet, or "".
        self._ended: OrderedDict[int, str] = OrderedDict()
        self._waiting_for_any: OrderedDict[Request, None] = OrderedDict()
        jobs.ledger.listeners.append(self._on_commit)

    @request("job-manager.wait")
    def _wait(self, request: Request) -> Any:
        jobid = request.get("id", int, constants.FLUX_JOBID_ANY)
        if jobid == constants.FLUX_JOBID_ANY:
            if self._ended:
                return _outcome(*self._ended.popitem(last=False))
            self._waiting_for_any[request] = None
            request.on_cancel = partial(self._waiting_for_any.pop, request)
        elif jobid in self._ended:
            return _outcome(jobid, self._ended.pop(jobid))
        elif jobid not in self._active:
            raise OSError(errno.ECHILD, "invalid job id, or job may be inactive and not waitable")
        elif self._active[jobid]:
            raise OSError(errno.EEXIST, "job id already has a waiter")
        else:
            self._active[jobid] = request
            self._claimed += 1
            request.on_cancel = partial(self._give_up, jobid)
        self._refuse_surplus()
        return LATER

    def _give_up(self, jobid: int) -> None:
        self._active[jobid] = None
        self._claimed -= 1

    def _refuse_surplus(self) -> None:
        while len(self._waiting_for_any) > len(self._active) - self._claimed:
            surplus, _ = self._waiting_for_any.popitem()
            surplus.fail(OSError(errno.ECHILD, "there are no more waitable jobs"))

    def _on_commit(self, batch: Batch) -> None:
        for job in batch:
            if not job.flags & constants.FLUX_JOB_WAITABLE:
                continue
            if job.stored_state != INACTIVE:
                self._active.setdefault(job.id, None)
            elif waiter := self._active.pop(job.id, None):
                self._claimed -= 1
                waiter.reply(_outcome(job.id, _problem(job)))
            elif self._waiting_for_any:
                waiter, _ = self._waiting_for_any.popitem(last=False)
                waiter.reply(_outcome(job.id, _problem(job)))
            else:
                self._ended[job.id] = _problem(job)
