"""The job manager with many jobs: long chains, wide fan-ins, and a journal that falls behind."""

import collections

import pytest

import flux.job
from flux.constants import FLUX_RPC_STREAMING
from flux.job._submission import prepare, requests
from flux_common.protocol.wire import STREAM_WINDOW
from flux_modules.job_manager.requests.journal import MAX_BUFFERED_EVENTS

LIFE = "submit validate depend priority alloc start finish release free clean".split()  # noqa: SIM905


def simulated(*parents):
    jobspec = flux.job.JobspecV1.from_command(["true"])
    jobspec.setattr("system.exec.test.run_duration", "0.0001s")
    wanted = [{"scheme": "afterok", "value": str(parent)} for parent in parents]
    jobspec.setattr("system.dependencies", wanted)
    return jobspec


def time_of(handle, jobid, name):
    return flux.job.event_wait(handle, jobid, name).timestamp


def chain(handle, length):
    ids = [flux.job.submit(handle, simulated(), urgency=0)]
    while len(ids) < length:
        ids.append(flux.job.submit(handle, simulated(ids[-1])))
    return ids


def test_a_chain_runs_in_order(instance, handle):
    ids = chain(handle, 200)
    instance.flux("job", "urgency", ids[0], "default")
    times = [time_of(handle, jobid, name) for jobid in ids for name in ("alloc", "clean")]
    assert times == sorted(times)


def test_a_failure_runs_down_a_chain_deeper_than_the_stack(handle):
    ids = chain(handle, 1200)
    flux.job.cancel(handle, ids[0])
    with pytest.raises(flux.job.JobException, match="can never be satisfied"):
        flux.job.event_wait(handle, ids[-1], "alloc")


def test_a_job_waits_for_the_last_of_many_parents(instance, handle):
    futures = [flux.job.submit_async(handle, simulated()) for _ in range(1000)]
    held = flux.job.submit(handle, simulated(), urgency=0)
    parents = [future.get_id() for future in futures]
    child = flux.job.submit(handle, simulated(held, *parents))
    instance.flux("job", "urgency", held, "default")
    removed = [e for e in flux.job.event_watch(handle, child) if e.name == "dependency-remove"]
    assert len(removed) == 1001
    assert time_of(handle, child, "depend") > time_of(handle, held, "clean")


@pytest.mark.parametrize("full", [False, True])
def test_a_journal_that_falls_behind_has_every_event_once(start, full):
    instance = start()
    early = int(flux.job.JobID(instance.flux("submit", "--wait", "true")))
    count = 2 * MAX_BUFFERED_EVENTS // len(LIFE)
    with instance.connect() as handle:
        journal = handle.rpc("job-manager.journal", {"full": full}, flags=FLUX_RPC_STREAMING)
        seen, ended = collections.defaultdict(list), 0

        def read():
            item = journal.get()
            journal.reset()
            for job in item["jobs"]:
                seen[job["id"]] += [name for _, name, _ in job["events"]]
            return item

        while not read().get("sentinel"):
            pass
        assert seen.pop(early, None) == (LIFE if full else None)
        simulate = "--setattr=exec.test.run_duration=0.0001s"
        instance.flux("submit", f"--cc=1-{count}", "--wait", "--quiet", simulate, "true")
        while ended < count:
            ended += sum(job["events"][-1][1] == "clean" for job in read()["jobs"])
    assert list(seen.values()) == [LIFE] * count


def test_the_events_of_submitted_jobs_wait_for_a_slow_reader(handle):
    (payload,) = requests([prepare(flux.job.JobspecV1.from_command(["true"]), urgency=0)])
    payload["events"] = ["exception", "clean"]
    stream = handle.rpc("job-manager.submit-follow", payload, flags=FLUX_RPC_STREAMING)
    (jobid,) = stream.get()["ids"]
    notes = [str(number) for number in range(3 * STREAM_WINDOW)]
    for note in notes:
        flux.job.job_raise(handle, jobid, "remark", 1, note)
    flux.job.cancel(handle, jobid, "last")
    flux.job.result(handle, jobid)
    assert len(stream._results) == STREAM_WINDOW
    stream.reset()
    *raised, clean = (event for item in stream._stream() for event in item["events"])
    assert [context["note"] for *_, context in raised] == [*notes, "last"] and clean[2] == "clean"
