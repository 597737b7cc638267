"""Rank 0 is killed, and another instance takes up its state directory."""

import os
import signal

import psutil
from waiting import assert_ends

import flux.job


def kill_leader(instance):
    """Returns once nothing of the instance is left."""
    processes = psutil.Process(instance.process.pid).children(recursive=True)
    os.kill(instance.broker_pid(0), signal.SIGKILL)
    assert instance.stop() != 0
    assert_ends(*processes)


def test_all_that_was_acknowledged_is_there_in_a_smaller_instance(start, tmp_path):
    statedir = f"-Sstatedir={tmp_path / 'state'}"
    first = start("-s3", statedir)
    done = first.flux("submit", "--wait", "echo", "kept")
    run = ("submit", "--wait-event=start", "-N1", "-x")
    once = first.flux(*run, "sh", "-c", "echo ran >>once; exec sleep 300")
    again = first.flux(*run, "--retries=1", "sh", "-c", "test $FLUX_JOB_ATTEMPT = 1 || sleep 300")
    first.flux(*run, "sleep", "300")
    queued = first.flux("submit", "--cc=1-500", "sh", "-c", "echo {cc} >>queued").split()
    child = first.flux("submit", f"--dependency=afterok:{again}", "true")
    first.flux("kvs", "put", "a.b=c")
    kill_leader(first)

    second = start("-s2", statedir)
    second.flux("queue", "drain")
    results = dict(map(str.split, second.flux("jobs", "-anc0", "-o{id} {result}").splitlines()))
    assert {results[jobid] for jobid in (done, again, child, *queued)} == {"COMPLETED"}
    assert results[once] == "FAILED"
    assert "instance stopped" in second.flux("job", "eventlog", once)
    assert (tmp_path / "once").read_text() == "ran\n"
    assert sorted(map(int, (tmp_path / "queued").read_text().split())) == list(range(1, 501))
    assert second.flux("job", "attach", done) == "kept"
    assert second.flux("kvs", "get", "a.b") == "c"
    assert second.flux("resource", "list", "-s", "allocated", "-no", "{ncores}") == "0"


def test_no_job_runs_twice_when_the_kill_comes_in_full_flow(start, tmp_path):
    statedir = f"-Sstatedir={tmp_path / 'state'}"
    first = start("-s2", statedir)
    ids = first.flux("submit", "--cc=1-600", "sh", "-c", "echo $FLUX_JOB_ID >>ran").split()
    with first.connect() as handle:
        flux.job.event_wait(handle, flux.job.JobID(ids[100]), "start")
    kill_leader(first)

    second = start("-s4", statedir)
    second.flux("queue", "drain")
    ran = (tmp_path / "ran").read_text().split()
    completed = second.flux("jobs", "-nc0", "-f", "completed", "-o{id}").split()
    failed = second.flux("jobs", "-nc0", "-f", "failed", "-o{id}").split()
    assert len(ran) == len(set(ran))
    assert sorted(completed + failed) == sorted(ids)
    assert set(completed) <= set(ran)
    assert len(failed) <= 2 * os.cpu_count()


def test_ids_are_not_used_again_after_a_purge(start, tmp_path):
    statedir = f"-Sstatedir={tmp_path / 'state'}"
    first = start(statedir)
    old = first.flux("submit", "--wait", "true")
    first.flux("job", "purge", "-f", "--num-limit=0")
    first.stop()
    with start(statedir).connect() as handle:
        new = flux.job.submit(handle, flux.job.JobspecV1.from_command(["true"]))
    assert new > flux.job.JobID(old)
