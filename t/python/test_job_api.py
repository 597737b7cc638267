"""The functions of flux.job."""

import pickle
import signal
import sys

import pytest

import flux.job
from flux.job import JobException, JobspecV1, JournalConsumer


def run(handle, script, *size, **options):
    return flux.job.submit(handle, JobspecV1.from_command(["sh", "-c", script], *size), **options)


@pytest.fixture
def canceled(handle):
    jobid = run(handle, "true", urgency=0)
    flux.job.cancel(handle, jobid, "not needed")
    return jobid


def test_wait_gives_each_result_once(handle):
    jobid = run(handle, "exit 3", waitable=True)
    assert flux.job.wait(handle) == (jobid, False, b"task(s) exited with exit code 3")
    with pytest.raises(ChildProcessError):
        flux.job.wait(handle)


def test_result_can_be_asked_again(handle, canceled):
    jobid = run(handle, "exit 3")
    assert [flux.job.result(handle, jobid).returncode for _ in range(2)] == [3, 3]
    outcome = flux.job.result_async(handle, canceled).get_dict()
    assert (outcome["result"], outcome["exception_note"]) == (4, "not needed")


def test_kill(handle):
    jobid = run(handle, "exec sleep 600")
    flux.job.event_wait(handle, jobid, "shell.start", "guest.exec.eventlog")
    flux.job.kill(handle, jobid, signal.SIGUSR1)
    assert flux.job.result(handle, jobid).result == "FAILED"


@pytest.mark.parametrize("function", ["result", "cancel", "kill", "job_output", "job_kvs"])
def test_an_unknown_job_is_an_error(handle, function):
    with pytest.raises(FileNotFoundError):
        getattr(flux.job, function)(handle, 12345)


def test_event_wait_never_waits_for_what_cannot_come(handle, canceled):
    with pytest.raises(JobException, match="type=cancel: not needed"):
        flux.job.event_wait(handle, canceled, "start")
    with pytest.raises(OSError, match="ended before event='start'"):
        flux.job.event_wait(handle, canceled, "start", raiseJobException=False)
    with pytest.raises(OSError, match="ended before"):
        flux.job.event_wait(handle, canceled, "init", "guest.exec.eventlog")
    with pytest.raises(FileNotFoundError):
        flux.job.event_wait(handle, 12345, "start")


def test_a_watch_that_is_left_ends_in_the_broker_too(handle):
    jobid = run(handle, "true", urgency=0)
    for _ in range(20):
        flux.job.event_wait(handle, jobid, "priority")
    handle._connection.wait(lambda: not handle._connection.session._pending)
    flux.job.cancel(handle, jobid)


def test_output_by_task_and_stream(handle):
    jobid = run(handle, "echo out$FLUX_TASK_RANK; echo err >&2", 2)
    output = flux.job.job_output(handle, jobid)
    assert (sorted(output.stdout.split()), output.stderr) == (["out0", "out1"], "err\nerr\n")
    for nowait in (False, True):
        one = flux.job.job_output(handle, jobid, tasks="1", labelio=True, nowait=nowait)
        assert one == ("1: out1\n", "1: err\n", "")


def test_lines_are_whole_however_they_were_written(handle):
    program = r"""if True:
        import os
        for byte in "é\r€\n\nlast".encode() + b"\xff":
            os.write(1, bytes([byte]))
            os.sched_yield()
    """
    jobspec = JobspecV1.from_command([sys.executable, "-c", program], unbuffered=True)
    jobid = flux.job.submit(handle, jobspec)
    lines = [line for _, line in flux.job.output_watch_lines(handle, jobid, labelio=True)]
    assert lines == ["0: é\r€", "0: ", "0: last\udcff"]
    assert flux.job.job_output(handle, jobid).stdout == "é\r€\n\nlast\udcff"


def test_much_output_arrives_in_order_through_the_reactor(handle):
    lines = []

    def on_line(watch):
        lines.append(watch.getline()[1])

    flux.job.output_watch_lines_async(handle, run(handle, "seq -f %0500g 20000")).then(on_line)
    handle.reactor_run()
    assert lines == [f"{number:0500}" for number in range(1, 20001)] + [None]


def test_the_output_of_a_job_that_never_ran(handle, canceled):
    with pytest.raises(JobException, match="not needed"):
        flux.job.job_output(handle, canceled)
    with pytest.raises(FileNotFoundError, match="no output yet"):
        flux.job.job_output(handle, canceled, nowait=True)
    with pytest.raises(OSError, match="never started"):
        list(flux.job.output_watch(handle, canceled))
    jobid = flux.job.submit(handle, JobspecV1.from_command(["/no/such"]))
    assert "/no/such" in flux.job.job_output(handle, jobid).stderr


def test_stored_keys(handle):
    jobspec = JobspecV1.from_command(["true"], environment={"PATH": "/usr/bin:/bin", "é": "\udcff"})
    jobid = flux.job.submit(handle, jobspec)
    flux.job.result(handle, jobid)
    found = flux.job.job_kvs_lookup(handle, jobid, ["jobspec", "R", "eventlog"])
    assert (found["id"], found["jobspec"], found["R"]["version"]) == (jobid, jobspec.jobspec, 1)
    assert found["eventlog"].count("\n") == 10
    assert flux.job.job_kvs_lookup(handle, jobid, ["nope"]) is None
    lookup = flux.job.JobKVSLookup(handle, [jobid, 123], ["R"], decode=False)
    assert [type(job["R"]) for job in lookup.data()] == [str]
    assert lookup.errors == ["JobID 123 unknown"]
    assert "output" in flux.job.job_kvs_guest(handle, jobid)


def test_timeleft(handle, instance):
    ask = [sys.executable, "-c", "import flux.job; print(flux.job.timeleft())"]
    assert instance.run(*ask).stdout == "inf\n"
    jobids = [
        flux.job.submit(handle, make(ask, duration="1h"))
        for make in (JobspecV1.from_command, JobspecV1.from_nest_command)
    ]
    for jobid in jobids:
        assert 3000 < float(flux.job.job_output(handle, jobid).stdout) <= 3600


def test_a_batch_script_runs_in_an_instance_of_its_own(handle):
    script = "\ufeff#!/bin/sh\r\necho $1 $(flux getattr size) $(flux config get a.b)\r\n"
    jobspec = JobspecV1.from_batch_command(
        script, "job", ["word"], num_slots=2, num_nodes=2, conf={"a": {"b": 7}}
    )
    assert flux.job.job_output(handle, flux.job.submit(handle, jobspec)).stdout == "word 2 7\n"


def test_the_journal_gives_the_past_in_order_and_resumes_from_a_timestamp(start):
    handle = start().connect()
    past = [run(handle, "true") for _ in range(5)]
    for jobid in past:
        flux.job.result(handle, jobid)
    consumer = JournalConsumer(handle, include_sentinel=True).start()
    events = [consumer.poll(60) for _ in range(50)]
    assert consumer.poll(60).is_empty()
    with pytest.raises(TimeoutError):
        consumer.poll(0.01)
    latest = run(handle, "true")
    events += [consumer.poll(60) for _ in range(10)]
    consumer.stop()
    assert consumer.poll(60) is None

    assert events == sorted(events, key=lambda event: event.timestamp)
    for jobid in (*past, latest):
        own = [pickle.loads(pickle.dumps(event)) for event in events if event.jobid == jobid]
        assert own == list(flux.job.event_watch(handle, jobid))
        assert [event.name for event in own if event.jobspec or event.R] == ["submit", "alloc"]

    resumed = []

    def on_event(event):
        resumed.append(event)
        if event == events[-1]:
            later.stop()

    later = JournalConsumer(handle, since=events[24].timestamp).set_callback(on_event).start()
    handle.reactor_run()
    assert resumed == [*events[25:], None]


def test_get_moves_on_through_the_events_of_a_watch(handle):
    jobid = flux.job.submit(handle, flux.job.JobspecV1.from_command(["true"]))
    with flux.job.event_watch_async(handle, jobid) as watch:
        assert watch.get(autoreset=False).name == watch.get().name == "submit"
        assert watch.get().name == "validate"
        assert list(iter(watch.get, None))[-1].name == "clean"
