"""A state directory of each format that was ever released opens, whole. See t/state/make.sh."""

import json
import shutil
from pathlib import Path

import pytest

import flux.job
from flux import kvs
from flux.job.list import JobList
from flux_modules.kvs.storage.database import FORMAT

STORED = Path(__file__).parents[1] / "state"


@pytest.fixture(params=range(1, FORMAT + 1), ids="format-{}".format)
def reopened(request, start, tmp_path):
    """The drained host, n2, has another rank than it had."""
    shutil.copytree(STORED / f"format-{request.param}", tmp_path / "state")
    return start("-s3", "--test-hosts=n2,n0,n1", f"-Sstatedir={tmp_path / 'state'}")


def jobs_of(handle):
    return {job.name: job for job in JobList(handle, filters=["all"]).jobs()}


def test_the_keys_and_the_drain_are_there(reopened):
    with reopened.connect() as handle:
        assert dict(kvs.get_dir(handle, "results")) == {"best": 0.5, "bytes": b"\xff\0"}
        assert (kvs.get(handle, "latest"), len(kvs.get_dir(handle, "empty"))) == (0.5, 0)
        history = kvs.watch(handle, "results.best", 0)
        assert [next(history).value, next(history).value] == [0.25, 0.5]
        assert kvs.namespace_list(handle) == ["scratch", "primary"]
        assert dict(kvs.get_dir(handle, ".", "scratch")) == {"only": "here"}
    stages = reopened.flux("kvs", "eventlog", "get", "stages")
    assert stages == "1.000000 first\n2.000000 second n=2"
    drained = reopened.flux("resource", "drain", "-no", "{ranks} {nodelist} {reason}")
    assert drained == "0 n2 bad fan"


def test_the_jobs_are_there_and_the_queue_continues(reopened):
    def output(name):
        return reopened.flux("job", "attach", jobs[name].id)

    reopened.flux("queue", "idle")
    with reopened.connect() as handle:
        jobs = jobs_of(handle)
        assert {name: job.status for name, job in jobs.items()} == {
            "completed": "COMPLETED",
            "failed": "FAILED",
            "retried": "COMPLETED",
            "canceled": "CANCELED",
            "running": "FAILED",
            "interrupted": "SCHED",
            "pending": "SCHED",
            "dependent": "DEPEND",
            "held": "SCHED",
        }
        completed, pending = jobs["completed"], jobs["pending"]
        assert (completed.nodelist, completed.cwd, completed.maxrss > 0) == ("n[0-1]", "/", True)
        assert (jobs["failed"].returncode, jobs["retried"].retries_used) == (3, 1)
        assert jobs["canceled"].exception.note == "not needed"
        assert "instance stopped" in jobs["running"].exception.note
        assert (pending.duration, pending.user.sweep.step) == (120, 3)
        assert jobs["dependent"].dependencies == [f"after-success={pending.id.f58}"]
        assert kvs.get(handle, f"{jobs['running'].id.kvs}.guest.progress") == 7

        attached = reopened.run("flux", "job", "attach", str(completed.id), text=False)
        assert sorted(attached.stdout.decode().splitlines()) == ["café 0", "café 1"]
        assert attached.stderr == b"\xff\xff"
        assert output("retried") == "try 0\ntry 1"
        events = [event.name for event in flux.job.event_watch(handle, jobs["retried"].id)]
        assert [events.count(name) for name in ("alloc", "retry", "finish")] == [2, 1, 1]
        records = flux.job.job_kvs_lookup(handle, completed.id, ["jobspec", "R"])
        environment = records["jobspec"]["attributes"]["system"]["environment"]
        assert environment == {"PATH": "/usr/bin:/bin", "WORD": "café"}
        assert records["R"]["execution"]["nodelist"] == ["n[0-1]"]

        assert "overnight" in reopened.flux("queue", "status")
        reopened.flux("queue", "start")
        outputs = [output(name) for name in ("pending", "dependent", "interrupted")]
        assert outputs == ["café more", "after", "resumed"]
        assert jobs_of(handle)["held"].contextual_info == "held"
        new = json.loads(reopened.flux("jobs", "--json", reopened.flux("submit", "--wait", "true")))
        assert new["id"] > jobs["held"].id
        assert new["nodelist"] != "n2"
