"""Takes up the active jobs again, by replaying their eventlogs."""

import json
from collections.abc import AsyncIterator

from flux._jobs.allocation import decode_r
from flux._jobs.spec_cache import cached_spec
from flux._jobs.stored import Phase, StoredJobspec
from flux._module import Module
from flux_modules.job_manager.ingest import cached_environment
from flux_modules.job_manager.job import Environment, Execution, Job


async def active_jobs(module: Module, deadline: float) -> AsyncIterator[Job]:
    for phase in (Phase.RUNNING, Phase.PENDING):
        after = None
        while rows := await module.rpc("kvs.jobs-page", {"phase": phase.value, "after": after}):
            after = rows[-1][:2]
            records = await module.rpc("kvs.jobs-records", {"ids": [row[1] for row in rows]})
            bases = {d: cached_environment(text) for d, text in records["environments"].items()}
            for jobid, eventlog, jobspec, resources in records["jobs"]:
                job = _replay(jobid, eventlog, StoredJobspec.decode(jobspec), resources, bases)
                job.deadline = deadline
                yield job


def _replay(
    jobid: int,
    eventlog: bytes,
    stored: StoredJobspec,
    resources: list[bytes],
    bases: dict[str | None, Environment],
) -> Job:
    job = Job(jobid, cached_spec(stored.spec), bases.get(stored.digest), stored.overrides)
    for event in map(json.loads, eventlog.splitlines()):
        job.apply(event["timestamp"], event["name"], event.get("context", {}))
    job.stored_state = job.state
    if job.holds_resources:
        job.shares = decode_r(resources[0])
        # Only job-exec can say whether it was started, so it must not be started again.
        job.execution = Execution.ORDERED
    return job
