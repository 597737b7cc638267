"""The job manager of a served instance, across the death of its leader."""

import os
import signal
import subprocess

import psutil
import pytest
from instance import TIMEOUT
from waiting import assert_ends

GATED = "echo started >>starts; until [ -e go ]; do sleep 0.1; done; echo done"


class Campaign:
    def __init__(self, directory):
        self.directory = directory
        self._environment = {**os.environ, "FLUX_URI": f"dir:{directory}/served"}

    def run(self, *args):
        options = {"capture_output": True, "text": True, "stdin": subprocess.DEVNULL}
        return subprocess.run(
            ["flux", *args], cwd=self.directory, env=self._environment, timeout=TIMEOUT, **options
        )

    def flux(self, *args):
        result = self.run(*args)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def kill_leader(self):
        leader = psutil.Process(int(self.flux("getattr", "broker.pid")))
        leader.send_signal(signal.SIGKILL)
        assert_ends(leader)


@pytest.fixture
def campaign(tmp_path):
    campaign = Campaign(tmp_path)
    campaign.flux("serve", "served")
    node = subprocess.Popen(["flux", "join", "--time-limit=10m", "served"], cwd=tmp_path)
    yield campaign
    campaign.run("shutdown")
    node.terminate()
    node.wait(TIMEOUT)
    assert "internal error" not in (tmp_path / "served" / "log").read_text()


def test_a_result_is_collected_once_whichever_leader_it_came_under(campaign):
    submit = ("submit", "--flags=waitable", "--wait")
    collected, failed, purged = (campaign.run(*submit, "false").stdout.strip() for _ in range(3))
    assert campaign.run("job", "wait", collected).returncode == 1
    campaign.flux("job", "purge", "--force", purged)
    campaign.kill_leader()
    campaign.flux("serve", "served")
    result = campaign.run("job", "wait", "--all")
    assert result.returncode == 1
    assert result.stderr.splitlines() == [f"{failed}: task(s) exited with exit code 1"]
    campaign.flux("shutdown")
    campaign.flux("serve", "served")
    campaign.flux("job", "wait", "--all")


def test_jobs_are_adopted_after_a_look_and_a_cancel_in_recovery_mode(campaign):
    kept = campaign.flux("submit", "--wait-event=start", "sh", "-c", GATED)
    canceled = campaign.flux("submit", "--wait-event=start", "sleep", "600")
    child = campaign.flux("submit", f"--dependency=afterok:{kept}", "true")
    campaign.kill_leader()
    campaign.flux("start", "--recovery=served", "flux", "cancel", canceled)
    campaign.flux("serve", "served")
    (campaign.directory / "go").touch()
    campaign.flux("queue", "drain")
    results = campaign.flux("jobs", "-no", "{result}", kept, canceled, child).split()
    assert results == ["COMPLETED", "CANCELED", "COMPLETED"]
    assert campaign.flux("job", "attach", kept) == "done"
    assert (campaign.directory / "starts").read_text() == "started\n"


def test_a_job_knows_when_its_node_leaves(campaign):
    assert 400 < int(campaign.flux("run", "flux", "job", "timeleft")) <= 600


def test_a_leader_ignores_the_batch_job_around_it(monkeypatch, request):
    monkeypatch.setenv("SLURM_JOB_ID", "none")
    monkeypatch.setenv("SLURM_JOB_END_TIME", "4000000000")
    assert request.getfixturevalue("campaign").flux("job", "timeleft", "-H") == "infinity"
