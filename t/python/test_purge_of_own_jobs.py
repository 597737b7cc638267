"""A command gets all of its own jobs, and a dependency its parent's fate, under any purging."""

import fcntl
import os
import subprocess

from waiting import until

import flux.job


def purge(handle):
    reply = handle.rpc("job-manager.purge", {"num_limit": 0, "force": True}).get()
    return reply["count"], reply["held"]


def stalled(instance, *command):
    """A command that blocks at its first word, and the pipe to read to let it go on."""
    reading, writing = os.pipe()
    os.write(writing, b"\n" * fcntl.fcntl(writing, fcntl.F_GETPIPE_SZ))
    process = subprocess.Popen(
        ["flux", *command],
        env={**os.environ, "FLUX_URI": instance.uri()},
        stdin=subprocess.DEVNULL,
        stdout=writing,
        stderr=writing,
    )
    os.close(writing)
    return process, open(reading, "rb")


def test_a_command_that_stalls_before_it_watches_still_gets_all(instance, handle):
    for count, *command in ((1, "run", "-v"), (20, "submit", "--watch", "--cc=1-20")):
        process, pipe = stalled(instance, *command, "echo", "hello")
        with process, pipe:
            until(lambda count=count: purge(handle) == (0, count))
            assert pipe.read().split().count(b"hello") == count
        assert process.returncode == 0
        until(lambda: purge(handle) == (0, 0))


def test_a_watched_job_may_go_once_it_has_been_shown(instance, handle):
    process, pipe = stalled(instance, "submit", "--watch", "--quiet", "--cc=0,999", "sleep", "{cc}")
    with process, pipe:
        until(lambda: purge(handle) == (1, 0))
        instance.flux("cancel", "--all")
        assert b"cancel" in pipe.read()


def test_a_new_job_sees_the_fate_of_a_parent_that_was_purged(instance, handle):
    good, bad = (
        instance.run("flux", "submit", "--wait", x).stdout.strip() for x in ("true", "false")
    )
    until(lambda: purge(handle) == (0, 0))
    for dependency in (f"afterok:{good}", f"afternotok:{bad}"):
        child = instance.flux("submit", f"--dependency={dependency}", "true")
        assert flux.job.result(handle, child).result == "COMPLETED"
    refused = instance.run("flux", "submit", f"--dependency=afterok:{bad}", "true")
    assert refused.returncode == 1 and "failed" in refused.stderr


def test_waiting_commands_say_that_the_instance_has_ended(start):
    instance = start()
    waiting = [
        stalled(instance, *command, "--urgency=hold", "true")
        for command in (["run"], ["submit", "--quiet", "--wait"])
    ]
    with instance.connect() as handle:
        until(lambda: len(flux.job.job_list(handle).get_jobs()) == 2)
        until(lambda: handle.rpc("kvs.stats-get").get()["watched_keys"])
    os.kill(instance.broker_pid(0), 9)
    for process, pipe in waiting:
        with process, pipe:
            assert b"the instance ended" in pipe.read()
        assert process.returncode == 1
