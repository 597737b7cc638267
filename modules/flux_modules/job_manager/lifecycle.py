"""The table of active jobs, and what each state calls for.

``advance`` looks only at a job's state, and may be called any number of times. So it is all that
is needed after an event, a replay, or the return of the scheduler or job-exec.
"""

import signal
from functools import cache, partial

from flux import constants
from flux._jobs import eventlog
from flux._kvs_protocol import Change
from flux._module import Module
from flux_modules.job_manager.job import (
    CLEANUP,
    DEPEND,
    INACTIVE,
    NEW,
    PRIORITY,
    RUN,
    SCHED,
    Context,
    Execution,
    Job,
)
from flux_modules.job_manager.ledger import Batch, Ledger
from flux_modules.job_manager.outbox import Outbox

_RELEASE_ALL = eventlog.Encoded({"ranks": "all", "final": True})


@cache
def priority_context(urgency: int) -> Context:
    expedited = urgency == constants.FLUX_JOB_URGENCY_EXPEDITE
    return eventlog.Encoded({"priority": constants.FLUX_JOB_PRIORITY_MAX if expedited else urgency})


class Lifecycle:
    def __init__(self, module: Module, ledger: Ledger) -> None:
        #: Jobs are here from the commit of ``submit`` to the commit of ``clean``.
        self.active: dict[int, Job] = {}
        #: Set when the module is being unloaded.
        self.closed = False
        #: When the instance's own allocation ends, or zero.
        self.deadline = float(module.host.attrs.get("resource.expiration") or 0)
        #: How many inactive jobs this module has purged.
        self.purged = 0
        self.ledger = ledger
        self.to_scheduler = Outbox(module)
        self.to_exec = Outbox(module)
        ledger.listeners.append(self._on_commit)

    def post(self, job: Job, name: str, context: Context | None = None) -> None:
        self.ledger.post(job, name, context)
        self.advance(job)

    def raise_exception(
        self, job: Job, kind: str, note: str, severity: int = 0, **more: object
    ) -> None:
        context = {"type": kind, "severity": severity, "note": note, "userid": job.userid}
        self.post(job, "exception", context | more)

    def requeue(self, job: Job, name: str, context: Context) -> None:
        """Post an event after which the scheduler must hear of the job anew.

        It hears only after the commit. By then no grant of the old request is under way, and
        no commit that shows the job running is.
        """
        job.unsettled += 1
        self.post(job, name, context)
        self.ledger.when_committed(partial(self._settle, job))

    def _settle(self, job: Job) -> None:
        job.unsettled -= 1
        self.advance(job)

    def _close_exec_log(self, job: Job) -> None:
        """End the exec eventlog of a job whose last attempt did not."""
        line = eventlog.line(self.ledger.timestamp(), "done")
        self.ledger.write(job, "guest.exec.eventlog", Change.APPEND.value, line.encode())

    def advance(self, job: Job) -> None:
        if job.state == DEPEND and not job.unmet:
            self.ledger.post(job, "depend")
        if job.state == PRIORITY:
            self.ledger.post(job, "priority", priority_context(job.urgency))
        self._update_queue(job)
        if job.state == RUN:
            self._start(job)
        elif job.state == CLEANUP:
            self._clean_up(job)

    def _update_queue(self, job: Job) -> None:
        ready = job.state == SCHED and job.stored_state != NEW and not job.unsettled
        wanted = (job.priority or 0) if ready else 0
        if wanted != job.queued_priority and self.to_scheduler.connected:
            job.queued_priority = wanted
            if wanted:
                self.to_scheduler.put("enqueue", job.id, wanted, job.spec.demand)
            else:
                self.to_scheduler.put("dequeue", job.id)

    def _start(self, job: Job) -> None:
        if job.stored_state == RUN and job.execution == Execution.NONE and self.to_exec.connected:
            job.execution = Execution.ORDERED
            environment = job.environment.text if job.environment else None
            self.to_exec.put(
                "start",
                *(job.id, job.attempt, job.spec, environment, job.overrides),
                *(job.shares, job.expiration),
            )

    def _clean_up(self, job: Job) -> None:
        if job.execution == Execution.ORDERED and self.to_exec.connected:
            job.execution = Execution.TERMINATING
            timed_out = job.exception and job.exception["type"] == "timeout"
            self.to_exec.put("terminate", job.id, signal.SIGALRM if timed_out else signal.SIGTERM)
        if job.execution != Execution.NONE:
            return
        if job.status is None and job.started:
            self._close_exec_log(job)
        if job.holds_resources:
            self.ledger.post(job, "release", _RELEASE_ALL)
            self.ledger.post(job, "free")
            # Not after the commit: whoever gets the resources starts only after a later one.
            self.to_scheduler.put("free", job.id)
        self.ledger.post(job, "clean")

    def _on_commit(self, batch: Batch) -> None:
        for job, entry in batch.items():
            if job.stored_state == INACTIVE:
                self.active.pop(job.id, None)
            elif entry.events:
                self.active[job.id] = job
                self.advance(job)
