"""Failures that show only with many jobs or messages."""

import collections
import gc
import os
import random
import signal
import time

import flux.job
from flux.job import FluxExecutor, JobspecV1

LIFE = "submit validate depend priority alloc start finish release free clean".split()  # noqa: SIM905
TRUE = JobspecV1.from_command(["true"])


def test_futures_that_are_never_freed_hold_nothing(start):
    handle = start().connect()
    gc.collect()
    gc.disable()
    try:
        before, kept = os.listdir("/proc/self/fd"), []
        for _ in range(1200):
            kept.append(flux.job.submit_async(handle, TRUE, urgency=0))
            kept[-1].get_id()
        assert os.listdir("/proc/self/fd") == before
    finally:
        gc.enable()
    assert len({future.get_id() for future in kept}) == 1200
    assert not handle._connection.session._pending


def test_a_watcher_sees_a_whole_life_whenever_it_joins(handle):
    rng = random.Random(1)
    for _ in range(100):
        jobid = flux.job.submit(handle, TRUE)
        time.sleep(rng.choice([0, 0.001, 0.003, 0.01]))
        assert [event.name for event in flux.job.event_watch(handle, jobid)] == LIFE


def test_every_task_of_a_wide_job_reports(handle):
    jobspec = JobspecV1.per_resource(
        ["printenv", "FLUX_TASK_RANK"], None, 4, "node", 576, None, True
    )
    output = flux.job.job_output(handle, flux.job.submit(handle, jobspec))
    assert sorted(map(int, output.stdout.split())) == list(range(2304))


def test_no_event_is_lost_through_a_stopped_broker(instance, handle):
    between, count = instance.broker_pid(1), 10_000
    with instance.connect(3) as listener:
        listener.event_subscribe("flood")
        os.kill(between, signal.SIGSTOP)
        try:
            for number in range(count):
                handle.event_send("flood", {"number": number})
            handle.get_rank()
        finally:
            os.kill(between, signal.SIGCONT)
        assert [listener.event_recv().payload["number"] for _ in range(count)] == list(range(count))


def test_each_job_of_an_ensemble_reports_each_event_once(start, tmp_path):
    seen, futures = collections.defaultdict(list), []
    watched = [name for name in LIFE if name in FluxExecutor.EVENTS]
    with FluxExecutor(handle_args=[start("-s10").uri()]) as executor:
        for number in range(1500):
            jobspec = JobspecV1.from_command(["echo", str(number)], output=tmp_path / str(number))
            futures.append(executor.submit(jobspec))
            for name in watched:
                futures[-1].add_event_callback(name, lambda f, event: seen[f].append(event.name))
    for number, future in enumerate(futures):
        assert (future.result(), sorted(seen[future])) == (0, sorted(watched))
        assert (tmp_path / str(number)).read_text() == f"{number}\n"
