"""``flux start --recovery`` looks into a state directory, and does no harm."""

import os
import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing

import pytest
from instance import TIMEOUT, Instance

RECOVERY = "recovery mode"


@pytest.fixture(scope="module")
def crashed(tmp_path_factory):
    """A state directory whose instance was killed with jobs in every state, and their ids."""
    directory = tmp_path_factory.mktemp("crashed")
    with Instance(directory, "-s2", "-Sstatedir=state") as instance:
        ids = {"done": instance.flux("submit", "--wait", "echo", "hello")}
        for name, option in {
            "plain": "-n1",
            "requeue": "--requeue",
            "retry": "--retries=1",
        }.items():
            ids[name] = instance.flux("submit", "--wait-event=start", option, "sleep", "600")
        ids["wide"] = instance.flux("submit", "-xN2", "--flags=waitable", "true")
        ids["held"] = instance.flux("submit", "--urgency=hold", "true")
        ids["child"] = instance.flux("submit", f"--dependency=afterok:{ids['wide']}", "true")
        ids["timed"] = instance.flux("submit", "--begin-time=+1s", "-xN2", "true")
        os.kill(instance.broker_pid(0), signal.SIGKILL)
    return directory / "state", ids


@pytest.fixture
def ids(crashed, tmp_path):
    shutil.copytree(crashed[0], tmp_path / "state")
    return crashed[1]


def stored(directory):
    """All that is stored, but for the inventory, which every instance writes anew."""
    with closing(sqlite3.connect(directory / "kvs.sqlite")) as database:
        changes = "SELECT key, kind, data FROM changes WHERE key NOT LIKE '%resource%' ORDER BY id"
        queries = (changes, "SELECT * FROM jobs", "SELECT * FROM marks")
        return [database.execute(query).fetchall() for query in queries]


def test_a_look_changes_nothing_whatever_the_configuration(ids, start, tmp_path):
    shutil.copytree(tmp_path / "state", tmp_path / "before")
    settings = ("--conf=job-manager.inactive-num-limit=0", "--conf=queues.other={}", "-s3")
    instance = start("--recovery=state", *settings)
    assert instance.flux("job", "attach", ids["done"]) == "hello"
    assert instance.flux("jobs", "-no", "{state}", ids["plain"]) == "RUN"
    for module in ("sched", "job-exec", "job-manager", "kvs"):
        instance.flux("module", "reload", module)
    # Purging by the settings comes round every two seconds, and a heartbeat as often.
    instance.flux("event", "sub", "--count=2", "heartbeat.pulse")
    instance.flux("resource", "list")
    os.kill(instance.broker_pid(0), signal.SIGTERM)
    instance.stop()
    assert instance.log_path.read_text() == ""
    assert stored(tmp_path / "state") == stored(tmp_path / "before")


def test_nothing_hangs_without_a_word(ids, start):
    instance = start("-rstate")
    for command in (
        ["queue", "drain"],
        ["watch", "--all"],
        ["job", "wait", "--all"],
        ["job", "attach", ids["plain"]],
        ["job", "status", ids["wide"]],
        ["job", "kill", ids["plain"]],
        ["run", "true"],
        ["submit", "true"],
    ):
        result = instance.run("flux", *command)
        assert result.returncode and RECOVERY in result.stderr, (command, result.stderr)
    assert RECOVERY in instance.flux("job", "why", ids["wide"])
    assert "when the last instance stopped" in instance.flux("job", "why", ids["plain"])
    assert instance.flux("queue", "idle") == "7 jobs"


def test_what_a_user_asks_for_is_stored(ids, start):
    looking = start("--recovery", "-Sstatedir=state")
    looking.flux("cancel", ids["wide"], ids["requeue"])
    looking.flux("job", "urgency", ids["held"], "default")
    looking.flux("update", ids["timed"], "duration=5m")
    looking.flux("job", "purge", "--force", ids["done"])
    assert looking.flux("jobs", "-no", "{state}", ids["held"], ids["child"]) == "SCHED\nDEPEND"
    looking.stop()
    later = start("-s2", "-Sstatedir=state")
    later.flux("job", "status", ids["held"])
    later.run("flux", "job", "status", ids["child"], ids["requeue"], ids["plain"])
    results = [ids[name] for name in ("wide", "child", "requeue", "plain")]
    assert later.flux("jobs", "-no", "{result}", *results).split() == [*["CANCELED"] * 3, "FAILED"]
    assert later.flux("jobs", "-no", "{retries_used}", ids["retry"]) == "1"
    assert later.flux("jobs", "-no", "{duration}", ids["timed"]) == "300.0"
    assert later.run("flux", "job", "status", ids["done"]).returncode


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--recovery=missing"], "missing: No such file"),
        (["--recovery=."], "is not a state directory"),
        (["--recovery=/etc/passwd"], "not a dump"),
        (["--recovery", "state"], "written as --recovery=DIR"),
        (["--recovery=.", "-Sstatedir=other"], "different directories"),
    ],
)
def test_what_is_no_state_directory_is_refused_and_not_made(tmp_path, options, words):
    command = ["flux", "start", *options, "true"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=TIMEOUT)
    assert result.returncode and words in result.stderr
    assert not os.listdir(tmp_path)


def test_a_directory_in_use_is_refused(start):
    result = start("-Sstatedir=state").run("flux", "start", "--recovery=state", "true")
    assert result.returncode and "in use" in result.stderr
