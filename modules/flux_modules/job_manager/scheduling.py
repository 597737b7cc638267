"""The job manager's side of its protocol with the scheduler.

The scheduler opens the stream ``job-manager.sched``. Each item is a list of updates, in order:

    ("held", id, demand, shares, expiration)   only at first: what running jobs have
    ("enqueue", id, priority, demand)          also for a change of priority
    ("dequeue", id)
    ("free", id)
    ("expires", id, expiration)                a running job's time limit has changed

It answers with ``job-manager.alloc {granted: [(id, shares)], denied: [(id, reason)]}``. A grant
may cross a dequeue; it is then handed straight back. The scheduler keeps nothing that a new one
cannot learn from the stream, so it can be replaced under running jobs.

``job-manager.allocated`` gives the cores and GPUs that jobs hold, by rank, scheduler or not.
"""

import errno
from functools import lru_cache

from flux_common.formats.allocation import Shares, describe, encode_r
from flux_common.formats.eventlog import Encoded
from flux_common.module import Host, Request, request, stream
from flux_common.protocol.kvs import Change
from flux_modules.job_manager.job import Job
from flux_modules.job_manager.lifecycle import Lifecycle

_PUT = Change.PUT.value


@lru_cache(maxsize=256)
def _annotated(summary: str) -> Encoded:
    return Encoded({"annotations": {"sched": {"resource_summary": summary}}})


class Scheduling:
    def __init__(self, host: Host, jobs: Lifecycle) -> None:
        self._host = host
        self._jobs = jobs

    @stream("job-manager.sched")
    def _connect(self, request: Request) -> None:
        jobs = self._jobs
        if jobs.to_scheduler.connected:
            raise OSError(errno.EEXIST, "a scheduler is loaded already")
        jobs.to_scheduler.connect(request)
        request.on_cancel = self._disconnect
        for job in jobs.active.values():
            if job.holds_resources:
                jobs.to_scheduler.put("held", job.id, job.spec.demand, job.shares, job.expiration)
        for job in jobs.active.values():
            jobs.advance(job)

    def _disconnect(self) -> None:
        self._jobs.to_scheduler.connect(None)
        for job in self._jobs.active.values():
            job.queued_priority = 0

    @request("job-manager.allocated")
    def _allocated(self, _: Request) -> dict[int, tuple[int, int]]:
        used: dict[int, tuple[int, int]] = {}
        for job in self._jobs.active.values():
            if job.holds_resources:
                for share in job.shares:
                    cores, gpus = used.get(share.rank, (0, 0))
                    used[share.rank] = (cores | share.cores, gpus | share.gpus)
        return used

    @request("job-manager.alloc")
    def _decided(self, request: Request) -> None:
        jobs = self._jobs
        if self._host.ending:
            return  # Were the grants handed back, the scheduler would go through the whole queue.
        for jobid, shares in request.get("granted", list):
            job = jobs.active.get(jobid)
            if not job or not job.queued_priority:
                jobs.to_scheduler.put("free", jobid)
                continue
            try:
                self._grant(job, shares)
            except Exception as error:
                if not job.holds_resources:
                    jobs.to_scheduler.put("free", jobid)
                jobs.fail_alone(job, error)
        for jobid, reason in request.get("denied", list):
            if (job := jobs.active.get(jobid)) and job.queued_priority:
                jobs.raise_exception(job, "alloc", reason)

    def _grant(self, job: Job, shares: Shares) -> None:
        jobs = self._jobs
        job.queued_priority = 0
        jobs.ledger.post(job, "alloc", _annotated(describe(shares).summary))
        job.shares = shares
        resources = encode_r(shares, job.times["t_run"], job.expiration)
        jobs.ledger.write(job, "R", _PUT, resources.encode())
