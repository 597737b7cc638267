"""The job manager's side of its protocol with job-exec.

job-exec opens the stream ``job-manager.exec``, naming the ``(id, attempt)`` that it has. A job
that may have been started and is not among them is failed, never started again. Each item of the
stream is a list of orders:

    ("start", id, attempt, spec, environment, overrides, shares, expiration)
    ("signal", id, number)
    ("terminate", id, number)
    ("expire_at", id, expiration)

It answers with ``job-manager.report``, a list of ``(id, attempt, appends, events)``. The appends
go to the job's guest keys, in the same commit as the events. The reply means that they are
committed; job-exec repeats a report that gets an error.

Whether a job is tried again is decided here alone, so that a cancel cannot cross a retry. An
attempt that might not be the last leaves its logs open, and hands over the appends that would
close them as ``closing`` in its ``finish``, with the ``setback`` that ended it early, if any.
"""

import errno
import signal
from typing import Any

from flux._kvs_protocol import Change
from flux._module import LATER, Request, request, stream
from flux_modules.job_manager.job import RUN, Context, Execution, Job
from flux_modules.job_manager.lifecycle import Lifecycle

_APPEND = Change.APPEND.value
_WORTH_A_RETRY = ("exec", "node-failure")


class Executing:
    def __init__(self, jobs: Lifecycle) -> None:
        self._jobs = jobs

    @stream("job-manager.exec")
    def _connect(self, request: Request) -> None:
        jobs = self._jobs
        if jobs.to_exec.connected:
            raise OSError(errno.EEXIST, "job-exec is loaded already")
        known = set(request.get("jobs", list))
        jobs.to_exec.connect(request)
        request.on_cancel = self._disconnect
        for job in jobs.active.values():
            if (job.id, job.attempt) not in known:
                self._lose(job, "the job was running when the instance stopped")
            jobs.advance(job)

    def _disconnect(self) -> None:
        self._jobs.to_exec.connect(None)
        for job in self._jobs.active.values():
            self._lose(job, "job-exec was unloaded")

    def _lose(self, job: Job, note: str) -> None:
        if job.execution != Execution.NONE:
            job.execution = Execution.NONE
            if job.may_retry:
                self._retry(job, {"note": note})
            elif job.state == RUN:
                self._jobs.raise_exception(job, "exec", note)
            self._jobs.advance(job)

    @request("job-manager.report")
    def _report(self, request: Request) -> Any:
        jobs = self._jobs
        for jobid, attempt, appends, events in request.get("reports", list):
            job = jobs.active.get(jobid)
            if not job or job.attempt != attempt or job.execution == Execution.NONE:
                continue
            for key, data in appends:
                jobs.ledger.write(job, key, _APPEND, data)
            for name, context in events:
                if name == "finish":
                    self._finished(job, context)
                elif name == "exception":
                    self._troubled(job, context)
                else:
                    jobs.post(job, name, context)
        jobs.ledger.when_committed(request.reply)
        return LATER

    def _troubled(self, job: Job, exception: Context) -> None:
        if job.may_retry and exception["severity"] == 0 and exception["type"] in _WORTH_A_RETRY:
            job.execution = Execution.TERMINATING
            self._jobs.to_exec.put("terminate", job.id, signal.SIGTERM)
        else:
            self._jobs.post(job, "exception", {**exception, "userid": job.userid})

    def _finished(self, job: Job, context: Context) -> None:
        job.execution = Execution.NONE
        if "closing" in context:
            context = dict(context)
            setback = context.pop("setback")
            if job.may_retry and (context["status"] or setback):
                note = {"note": setback} if setback else {}
                self._retry(job, {"status": context["status"], **note})
                return
            for key, data in context.pop("closing"):
                self._jobs.ledger.write(job, key, _APPEND, data)
        self._jobs.post(job, "finish", context)

    def _retry(self, job: Job, context: Context) -> None:
        self._jobs.to_scheduler.put("free", job.id)
        self._jobs.requeue(job, "retry", context)
