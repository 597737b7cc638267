"""A fault while one job is taken in refuses that job alone, and waiting submissions are counted."""

import asyncio
import errno
from types import SimpleNamespace

import pytest

from flux.job import JobspecV1
from flux.job._submission import prepare, requests
from flux_common.module import Module, Turn
from flux_common.protocol.wire import REQUEST, RESPONSE, Message
from flux_modules.job_manager.intake import ingest
from flux_modules.job_manager.ledger import Ledger
from flux_modules.job_manager.lifecycle import Lifecycle


def submission(*names):
    specs = [JobspecV1.from_command([name]) for name in names]
    for spec in specs:
        spec.setattr("system.dependencies", [{"scheme": "afterany", "value": "1"}])
    (payload,) = requests(map(prepare, specs))
    return payload


async def take_in(payloads, step=None):
    """Returns the answers, the stored ids and the backlogs. ``step`` fails for the job "odd"."""

    def fault(at, spec):
        if at == step and spec.program.name == "odd":
            raise ZeroDivisionError

    async def refusals(specs):
        return [fault("parents", spec) for spec in specs]

    def emit(message):
        if message.kind == RESPONSE:
            answers.put_nowait(message.payload["ids"])
            return
        if message.topic == "kvs.record":
            stored.update(job.id for job in message.payload.jobs)
        module.deliver(Message(RESPONSE, "", [], message.tag))

    loop, answers, stored, backlogs = asyncio.get_running_loop(), asyncio.Queue(), set(), []
    host = SimpleNamespace(loop=loop, turn=Turn(loop), attrs={"security.owner": "0"}, config={})
    host.machine = SimpleNamespace(now=loop.time)
    module = Module("job-manager", host, emit)
    module.note_backlog = backlogs.append
    jobs = Lifecycle(module, Ledger(module))
    post, parse = jobs.post, ingest.cached_spec
    jobs.post = lambda job, *event: fault("create", job.spec) or post(job, *event)
    queues = SimpleNamespace(defaults=lambda spec: None, check=lambda spec: fault("queue", spec))
    parking, dependencies = SimpleNamespace(listeners=[]), SimpleNamespace(refusals=refusals)
    module.serve(ingest.Ingest(module, jobs, queues, parking, dependencies, 0))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            ingest, "cached_spec", lambda text: fault("parse", parse(text)) or parse(text)
        )
        found = []
        for tag, payload in enumerate(payloads, 1):
            module.deliver(Message(REQUEST, "job-manager.submit", payload, tag))
            found += await asyncio.wait_for(answers.get(), 60)
    return found, stored, backlogs


@pytest.mark.parametrize("step", ["parse", "queue", "parents", "create"])
def test_a_fault_refuses_one_job(step):
    payloads = [submission("before", "odd", "after"), submission("next")]
    (before, odd, after, following), stored, _ = asyncio.run(take_in(payloads, step))
    assert odd[0] == errno.EINVAL and "ZeroDivisionError" in odd[1]
    assert stored == {before, after, following}


def test_a_submission_counts_as_backlog_until_it_is_taken():
    _, _, (waiting, taken) = asyncio.run(take_in([submission("x" * 50_000)]))
    assert waiting > 50_000 and taken == 0
