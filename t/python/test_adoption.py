"""Running jobs outlive the leader of a served instance, on real processes."""

import json
import os
import subprocess
from collections import Counter

import psutil
import pytest
from instance import TIMEOUT
from waiting import assert_ends, until

import flux
import flux.job


class Campaign:
    """A served directory and its nodes. Jobs run in ``directory``."""

    def __init__(self, directory):
        self.directory = directory
        self.state = directory / "state"
        self.leader = None
        self.nodes = []
        self._environment = {**os.environ, "FLUX_URI": f"dir:{self.state}"}

    def run(self, *args, **options):
        defaults = {"capture_output": True, "text": True, "timeout": 3 * TIMEOUT}
        if "input" not in options:
            defaults["stdin"] = subprocess.DEVNULL
        command = ["flux", *map(str, args)]
        return subprocess.run(
            command, env=self._environment, cwd=self.directory, **defaults | options
        )

    def flux(self, *args, **options):
        result = self.run(*args, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def serve(self):
        self.flux("serve", self.state)
        self.leader = psutil.Process(int(self.flux("getattr", "broker.pid")))

    def join(self):
        with (self.directory / f"node-{len(self.nodes)}.log").open("w") as log:
            command = ["flux", "join", self.state]
            self.nodes.append(
                subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            )

    def kill_leader(self):
        self.leader.kill()
        assert_ends(self.leader)

    def start(self, *options, script):
        """Returns the job's id once it has started. ``until_there FILE`` waits for a file."""
        prelude = 'until_there() { until test -e "$1"; do sleep 0.02; done; }\n'
        return self.flux("submit", "--wait-event=start", *options, "bash", "-c", prelude + script)

    def touch(self, name):
        (self.directory / name).touch()

    def await_file(self, name):
        until((self.directory / name).exists)

    def events(self, jobid, *options):
        lines = self.flux("job", "eventlog", "--format=json", *options, jobid).splitlines()
        return [json.loads(line) for line in lines]

    def assert_ran_once(self, jobid):
        self.flux("job", "wait-event", jobid, "clean")
        names = [event["name"] for event in self.events(jobid)]
        assert " ".join(names).endswith("priority alloc start finish release free clean")
        names = [event["name"] for event in self.events(jobid, "--path=guest.exec.eventlog")]
        assert set(Counter(names).values()) == {1}

    def close(self):
        self.run("shutdown")
        for node in self.nodes:
            node.terminate()
        for node in self.nodes:
            node.wait(TIMEOUT)
        assert_ends(self.leader)
        for log in [*self.directory.glob("*.log"), *self.state.glob("*log")]:
            assert "Traceback" not in log.read_text(), log.read_text()


@pytest.fixture
def campaign(tmp_path):
    served = Campaign(tmp_path)
    served.serve()
    served.join()
    yield served
    served.close()


def numbers(last):
    return "".join(f"{number}\n" for number in range(1, last + 1))


def test_a_leader_is_killed_in_the_midst_of_output(campaign):
    script = """
        echo once >> starts
        count=0
        until test -e enough; do seq $((count + 1)) $((count += 500)); touch printing; done
        echo $count > count
        exit 7
    """
    jobid = campaign.start(script=script)
    campaign.await_file("printing")
    for _ in range(2):
        campaign.kill_leader()
        campaign.serve()
    campaign.touch("enough")

    attached = campaign.run("job", "attach", jobid)
    assert attached.returncode == 7
    is_whole = attached.stdout == numbers(int((campaign.directory / "count").read_text()))
    assert is_whole
    assert (campaign.directory / "starts").read_text() == "once\n"
    campaign.assert_ran_once(jobid)


def test_a_job_prints_more_than_its_window_and_ends_while_there_is_no_leader(campaign):
    jobid = campaign.start(script="until_there go; seq 1000000; touch printed; exit 3")
    campaign.kill_leader()
    campaign.touch("go")
    campaign.await_file("printed")
    campaign.serve()

    attached = campaign.run("job", "attach", jobid)
    assert (attached.returncode, attached.stdout == numbers(1_000_000)) == (3, True)
    campaign.assert_ran_once(jobid)


def test_3000_short_jobs_each_run_once_under_three_leaders_that_are_killed(campaign):
    campaign.join()
    campaign.flux("queue", "stop")
    campaign.flux("submit", "--quiet", "--cc=1-3000", "sh", "-c", "echo {cc} >> starts; echo {cc}")
    campaign.touch("starts")
    starts = campaign.directory / "starts"
    campaign.flux("queue", "start")
    for count in (300, 1200, 2100):
        until(lambda count=count: starts.read_text().count("\n") >= count)
        campaign.kill_leader()
        campaign.serve()
    campaign.flux("queue", "drain")

    assert sorted(map(int, starts.read_text().split())) == list(range(1, 3001))
    listed = campaign.flux("jobs", "-a", "--count=0", "-no", "{id.dec} {status}").splitlines()
    jobs = dict(line.split() for line in listed)
    assert Counter(jobs.values()) == {"COMPLETED": 3000}
    with flux.Flux(f"dir:{campaign.state}") as handle:
        outputs = [flux.job.job_output(handle, jobid).stdout for jobid in sorted(map(int, jobs))]
    assert "".join(outputs) == numbers(3000)


def test_a_time_limit_holds_while_there_is_no_leader(campaign):
    jobid = campaign.start(
        "-t3s", script="trap 'touch alarmed; exit 9' ALRM; touch ready; until_there never"
    )
    campaign.await_file("ready")
    campaign.kill_leader()
    campaign.await_file("alarmed")
    campaign.serve()

    campaign.flux("job", "wait-event", jobid, "clean")
    assert campaign.flux("jobs", "-no", "{result} {returncode}", jobid) == "TIMEOUT 9"


def test_two_nodes_pass_a_pmi_barrier_and_share_a_file_across_the_kill(campaign):
    campaign.join()
    script = """
        ask() { echo "cmd=$*" >&$PMI_FD; read -r answer <&$PMI_FD; }
        ask init pmi_version=1 pmi_subversion=1
        ask get_my_kvsname
        kvs=kvsname=${answer##*kvsname=}
        for round in 1 2; do
            ask put $kvs key=$PMI_RANK.$round value=from$PMI_RANK
            touch put$PMI_RANK.$round
            test $PMI_RANK.$round = 1.2 && until_there go
            ask barrier_in
            ask get $kvs key=$((1 - PMI_RANK)).$round
            echo $round ${answer##*value=}
        done
        ask finalize
    """
    jobid = campaign.start("-N2", "--output=out", script=script)
    campaign.await_file("put0.2")
    campaign.await_file("put1.2")
    campaign.kill_leader()
    campaign.touch("go")
    campaign.serve()

    campaign.assert_ran_once(jobid)
    lines = sorted((campaign.directory / "out").read_text().splitlines())
    assert lines == ["1 from0", "1 from1", "2 from0", "2 from1"]


def test_an_adopted_job_takes_input_signals_and_a_cancel(campaign):
    campaign.join()
    reader = campaign.start(script="cat")
    sleeper = campaign.start(script="trap 'touch signalled' USR1; touch ready; until_there never")
    campaign.await_file("ready")
    campaign.kill_leader()
    campaign.serve()

    assert campaign.flux("job", "attach", reader, input="hello\n") == "hello"
    campaign.flux("job", "kill", "-s", "USR1", sleeper)
    campaign.await_file("signalled")
    campaign.flux("cancel", sleeper)
    assert campaign.run("job", "status", sleeper).returncode == 143


@pytest.mark.parametrize("how", ["--keep-running", "SIGTERM"])
def test_a_leader_hands_its_jobs_over(campaign, how):
    jobid = campaign.start(script="echo before; until_there go; echo after")
    if how == "SIGTERM":
        campaign.leader.terminate()
    else:
        campaign.flux("shutdown", how)
    assert_ends(campaign.leader)
    campaign.serve()
    campaign.touch("go")

    assert campaign.flux("job", "attach", jobid) == "before\nafter"
    campaign.assert_ran_once(jobid)
