"""Takes up the active jobs again, by replaying their eventlogs.

A job whose records cannot be understood is taken up as far as they can, and then failed.
"""

import json
from contextlib import suppress

from flux_common.formats.allocation import decode_r
from flux_common.formats.jobspec.spec import cached_spec
from flux_common.formats.jobspec.stored import Phase, StoredJobspec
from flux_common.module import Module
from flux_common.protocol.wire import loads
from flux_modules.job_manager.intake.ingest import cached_environment
from flux_modules.job_manager.job import Execution, Job, updated
from flux_modules.job_manager.lifecycle import Lifecycle

# Stands in for a jobspec that cannot be read. It never runs.
_UNREADABLE = {
    "version": 1,
    "resources": [
        {"type": "slot", "count": 1, "label": "task", "with": [{"type": "core", "count": 1}]}
    ],
    "tasks": [{"command": ["unreadable"], "slot": "task", "count": {"per_slot": 1}}],
    "attributes": {"system": {"duration": 0}},
}


async def recover(module: Module, jobs: Lifecycle) -> None:
    """Fill the table of active jobs from the KVS."""
    faults = []
    for phase in (Phase.RUNNING, Phase.PENDING):
        after = None
        while rows := await module.rpc("kvs.jobs-page", {"phase": phase.value, "after": after}):
            after = rows[-1][:2]
            summaries = {jobid: summary for _, jobid, summary in rows}
            records = await module.rpc("kvs.jobs-records", {"ids": list(summaries)})
            for jobid, eventlog, jobspec, resources in records["jobs"]:
                try:
                    job = _replay(jobid, eventlog, jobspec, resources, records["environments"])
                except Exception as error:
                    job = _salvage(jobid, eventlog, resources, summaries[jobid])
                    faults.append((job, error))
                job.stored_state, job.deadline = job.state, jobs.deadline
                if job.holds_resources:
                    # Only job-exec can say whether it was started, so it is not started again.
                    job.execution = Execution.ORDERED
                jobs.active[jobid] = job
    for job, fault in faults:
        jobs.fail_alone(job, fault)


def _replay(
    jobid: int, eventlog: bytes, jobspec: bytes, resources: list[bytes], bases: dict[str, str]
) -> Job:
    stored = StoredJobspec.decode(jobspec)
    environment = cached_environment(bases[stored.digest]) if stored.digest else None
    job = Job(jobid, cached_spec(stored.spec), environment, stored.overrides)
    for line in eventlog.splitlines():
        _apply(job, line)
    if job.holds_resources:
        job.shares = decode_r(resources[0])
    return job


def _salvage(jobid: int, eventlog: bytes, resources: list[bytes], summary: bytes) -> Job:
    spec = cached_spec(json.dumps(_UNREADABLE))
    with suppress(Exception):
        spec = updated(spec, {"attributes.system.job.name": loads(summary)["name"]})
    job = Job(jobid, spec, None, {})
    for line in eventlog.splitlines():
        with suppress(Exception):
            _apply(job, line)
    with suppress(Exception):
        job.shares = decode_r(resources[0]) if job.holds_resources else ()
    return job


def _apply(job: Job, line: bytes) -> None:
    event = json.loads(line)
    job.apply(event["timestamp"], event["name"], event.get("context", {}))
