"""The state directory: its format and lock, a killed broker, and giving space back."""

import os
import signal
import sqlite3
import subprocess
from contextlib import closing, suppress

import pytest

import flux.job
from flux import kvs


@pytest.fixture
def statedir(tmp_path):
    return tmp_path / "state"


def flux_start(statedir, *command):
    return subprocess.run(
        ["flux", "start", f"-Sstatedir={statedir}", *command],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=60,
    )


def assert_refused(statedir, sentence):
    before = {path: path.read_bytes() for path in statedir.glob("*.sqlite")}
    result = flux_start(statedir, "echo", "ran")
    assert (result.returncode, result.stdout) == (1, "")
    assert sentence in result.stderr and len(result.stderr.splitlines()) == 1, result.stderr
    assert before == {path: path.read_bytes() for path in statedir.glob("*.sqlite")}


def test_a_second_instance_is_kept_out(start, statedir):
    first = start(f"-Sstatedir={statedir}")
    first.flux("kvs", "put", "a=1")
    files = sorted(statedir.iterdir())
    assert_refused(statedir, "is in use by another instance")
    assert sorted(statedir.iterdir()) == files
    assert first.flux("kvs", "get", "a") == "1"
    first.stop()
    assert (statedir / "kvs.sqlite").stat().st_mode & 0o077 == 0
    start(f"-Sstatedir={statedir}")
    assert_refused(statedir, "is in use by another instance")


def test_what_cannot_be_read_is_refused_and_left_alone(statedir):
    assert flux_start(statedir, "flux", "kvs", "put", f"a={'x' * 99999}").returncode == 0
    path = statedir / "kvs.sqlite"
    sound = path.read_bytes()

    def altered(pragma):
        path.write_bytes(sound)
        with closing(sqlite3.connect(path)) as connection:
            connection.execute(f"PRAGMA {pragma}")
        return path.read_bytes()

    for content, sentence in [
        (altered("user_version = 99"), "has format 99, from a newer release"),
        (altered("application_id = 0"), "was not written by Flux"),
        (b"some text\n" * 1000, "is damaged"),
        (sound[: len(sound) // 2], "is damaged"),
        (sound[:-40960] + bytes(4096) + sound[-36864:], "is damaged"),
    ]:
        path.write_bytes(content)
        assert_refused(statedir, sentence)


def test_a_large_file_opens_unread_and_its_damage_fails_only_what_meets_it(statedir):
    put = ("flux", "kvs", "put")
    assert flux_start(statedir, *put, "sound=1", f"hurt={'x' * 99999}").returncode == 0
    with (statedir / "kvs.sqlite").open("r+b") as file:
        file.seek(-40960, os.SEEK_END)
        file.write(bytes(4096))
        file.truncate(1 << 30)
    result = flux_start(statedir, "flux", "kvs", "get", "sound", "hurt")
    assert (result.returncode, result.stdout) == (1, "1\n")
    assert "hurt: " in result.stderr and "is damaged" in result.stderr


def test_a_file_is_no_state_directory(statedir):
    statedir.touch()
    assert_refused(statedir, "is not a directory")


def test_acknowledged_commits_survive_a_killed_leader_whole(start, statedir):
    instance = start("-s2", f"-Sstatedir={statedir}")
    leader, acknowledged = instance.broker_pid(0), []
    with instance.connect(1) as handle, suppress(OSError):
        kvs.namespace_create(handle, "kept")
        transaction, pending = kvs.KVSTxn(handle, namespace="kept"), []
        for number in range(100_000):
            transaction.put("last", number)
            transaction.append("all", f"{number} ")
            pending.append(transaction.commit_async())
            if len(pending) > 50:
                acknowledged.append(pending.pop(0).get())
            if number == 500:
                os.kill(leader, signal.SIGKILL)
    instance.stop()
    with start(f"-Sstatedir={statedir}").connect() as handle:
        last = kvs.get(handle, "last", "kept")
        assert last + 1 >= len(acknowledged) >= 450
        assert kvs.get(handle, "all", "kept").split() == [str(n) for n in range(last + 1)]
        changes = kvs.watch(handle, "last", acknowledged[99], "kept")
        assert next(changes)[:2] == (acknowledged[100], b"100")


def test_purging_frees_output_and_environments_but_not_what_is_shared(start, statedir):
    def used():
        return sum(path.stat().st_size for path in statedir.glob("kvs.sqlite*"))

    def run(environment):
        spec = flux.job.JobspecV1.from_command(["seq", "20000"])
        spec.environment = {"PATH": os.environ["PATH"], **environment}
        flux.job.event_wait(handle, jobid := flux.job.submit(handle, spec), "clean")
        return flux.job.JobID(jobid)

    with start(f"-Sstatedir={statedir}").connect() as handle:
        kept, *ids = [run({"BULK": f"{max(n, 1):02}" * 50_000}) for n in range(30)]
        full = used()
        assert handle.rpc("job-manager.purge", {"ids": ids, "force": True}).get()["count"] == 29
        assert full > 6 << 20 and used() < 1 << 20
        assert not kvs.exists(handle, ids[0].kvs)
        jobspec = kvs.get(handle, f"{kept.kvs}.jobspec")
        assert jobspec["attributes"]["system"]["environment"]["BULK"] == "01" * 50_000
