"""The queue as a whole.

job-manager.queue-status  -> {pending, queued, running, scheduler}
job-manager.drain         answers when no job is active
job-manager.idle          answers when no job runs or is with the scheduler -> {pending}
"""

from functools import partial
from typing import Any

from flux._module import LATER, Request, request
from flux_modules.job_manager.job import RUN, Job
from flux_modules.job_manager.ledger import Batch
from flux_modules.job_manager.lifecycle import Lifecycle


def _is_busy(job: Job) -> bool:
    return job.state >= RUN or job.queued_priority > 0


class Queue:
    def __init__(self, jobs: Lifecycle) -> None:
        self._jobs = jobs
        self._draining: dict[Request, None] = {}
        self._idling: dict[Request, None] = {}
        #: The last job that was found busy, which saves a scan for as long as it stays so.
        self._witness: Job | None = None
        jobs.ledger.listeners.append(self._on_commit)

    @request("job-manager.queue-status")
    def _status(self, _: Request) -> dict[str, Any]:
        active = self._jobs.active.values()
        running = sum(job.state >= RUN for job in active)
        return {
            "pending": len(active) - running,
            "queued": sum(job.queued_priority > 0 for job in active),
            "running": running,
            "scheduler": self._jobs.to_scheduler.connected,
        }

    @request("job-manager.drain")
    def _drain(self, request: Request) -> Any:
        return self._wait(request, self._draining)

    @request("job-manager.idle")
    def _idle(self, request: Request) -> Any:
        return self._wait(request, self._idling)

    def _wait(self, request: Request, waiters: dict[Request, None]) -> Any:
        waiters[request] = None
        request.on_cancel = partial(waiters.pop, request)
        self._on_commit({})
        return LATER

    def _on_commit(self, _: Batch) -> None:
        active = self._jobs.active
        if not active:
            self._release(self._draining, None)
        if not self._idling:
            return
        if not (self._witness and self._witness.id in active and _is_busy(self._witness)):
            self._witness = next(filter(_is_busy, reversed(active.values())), None)
        if not self._witness:
            self._release(self._idling, {"pending": len(active)})

    def _release(self, waiters: dict[Request, None], payload: Any) -> None:
        while waiters:
            waiters.popitem()[0].reply(payload)
