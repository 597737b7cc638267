"""Resources and scheduling in a real served instance, while nodes join and leave."""

import json
import os
import signal
import socket
import subprocess

import psutil
import pytest
from instance import TIMEOUT, Instance
from waiting import assert_ends, until

import flux
import flux.constants
import flux.resource
from flux_common.protocol.membership import MoveTimeLimit

HOST = socket.gethostname()
UNTIL_GO = ("sh", "-c", "until [ -e go ]; do sleep 0.1; done")


class Served(Instance):
    def __init__(self, directory):
        self.directory = directory
        self.state = directory / "state"
        self.nodes = []

    def uri(self, rank=0):
        return f"dir:{self.state}"

    def serve(self, *options):
        self.flux("serve", *options, self.state)

    def join(self, *options, launcher=()):
        """Returns the process once its brokers are online."""
        before = set(self.ranks("online"))
        with (self.directory / "nodes.log").open("a") as log:
            command = [*launcher, "flux", "join", *options, self.state]
            node = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self.nodes.append(node)
        until(lambda: set(self.ranks("online")) - before)
        return node

    def join_together(self, size):
        return self.join(
            launcher=("flux", "start", "flux", "run", f"-n{size}", "-N1", "-o", "pmi=simple")
        )

    def leave(self, node):
        before = self.ranks("all")
        node.terminate()
        assert node.wait(TIMEOUT) == 0
        until(lambda: self.ranks("all") != before)

    def ranks(self, state):
        with self.connect() as handle:
            return list(flux.resource.resource_status(handle).get()[state])

    def field(self, job, name):
        return self.flux("jobs", "-no", f"{{{name}}}", job)

    def why(self, job):
        return self.flux("job", "why", job)

    def stop(self):
        try:
            self.flux("shutdown")
            for node in self.nodes:
                node.wait(TIMEOUT)
        finally:
            for node in self.nodes:
                node.kill()
        log = (self.state / "log").read_text()
        assert "internal error" not in log and "Traceback" not in log, log


@pytest.fixture
def served(tmp_path):
    with Served(tmp_path) as instance:
        yield instance


def test_a_node_runs_what_it_has_time_for_and_then_vanishes(served):
    served.serve()
    long, wide = served.flux("submit", "-t1h", "true"), served.flux("submit", "-N2", "true")
    short = served.flux("submit", "-t10s", "true")
    unlimited = served.flux("submit", "sleep", "inf")
    assert "waits because no node has joined" in served.why(short)
    with served.connect() as handle:
        waiting = handle.rpc("sched.waiting").get()
    assert [jobs for _, jobs in waiting] == [1, 1, 1, 1]

    node = served.join("--time-limit=10m")
    served.flux("job", "status", short)
    served.flux("job", "wait-event", unlimited, "start")
    assert served.field(short, "ranks") == "1"
    assert float(served.field(unlimited, "expiration")) == 0
    assert "no node has time for it: it needs its time limit of 1h" in served.why(long)
    assert "it needs 2 nodes, and can get 1" in served.why(wide)

    follower = served.connect().rpc(
        "resource.journal", {"follow": True}, 0, flux.constants.FLUX_RPC_STREAMING
    )
    follower.get()
    served.leave(node)
    served.flux("job", "wait-event", unlimited, "clean")
    assert served.field(unlimited, "result") == "FAILED"
    assert served.flux("resource", "list", "-s", "all", "-no", "{nnodes}") == "0"
    assert served.flux("resource", "status", "-no", "{state} {ranks}") == "exclude 0"
    past = map(json.loads, served.flux("resource", "eventlog", "--format=json").splitlines())
    assert {event["context"].get("idset") for event in past} == {None, "0"}
    followed = []
    while "offline" not in followed:
        follower.reset()
        followed += [event["name"] for event in follower.wait_for(TIMEOUT).get()["events"]]

    served.join(), served.join()
    served.flux("job", "status", long, wide)
    assert served.field(wide, "ranks") == "[2-3]"
    refusal = served.run("flux", "submit", "--requires=rank:1", "true")
    assert refusal.returncode and "no node that could join matches 'rank:1'" in refusal.stderr
    until(
        lambda: (
            json.loads(served.flux("kvs", "get", "resource.R"))["execution"]["R_lite"][0]["rank"]
            == "0,2-3"
        )
    )


def test_the_scheduler_follows_the_clock_and_changes_of_a_time_limit(served, tmp_path):
    (tmp_path / "site.toml").write_text(f"""
        resource.noverify = true
        resource.config = [{{ hosts = "{HOST}", cores = "0-1" }}]
    """)
    served.serve("-c", tmp_path / "site.toml")
    served.join("--time-limit=2h")
    simulated = "--setattr=exec.test.run_duration="
    endless = served.flux("submit", f"{simulated}1d", "true")
    first = served.flux("submit", f"{simulated}0.01s", "-n2", "-t1h", "true")
    behind = served.flux("submit", f"{simulated}0.01s", "true")
    assert f"could delay job {first}" in served.why(behind)
    with served.connect() as handle:
        # The node has time for the first job for a few seconds more. Then only an alarm can tell.
        handle.rpc("broker.time-limit", MoveTimeLimit(3616.0), 1).get()
        served.flux("job", "status", behind)
        served.flux("cancel", endless)
        assert "no node has time for it" in served.why(first)
        handle.rpc("broker.time-limit", MoveTimeLimit(7200.0), 1).get()
    served.flux("job", "status", first)


def test_a_job_stays_within_one_allocation(served):
    served.serve()
    two, three = (served.flux("submit", f"-N{size}", "true") for size in (2, 3))
    served.join()
    served.join_together(2)
    served.flux("job", "status", two)
    assert served.field(two, "ranks") == "[2-3]"
    assert "no allocation is wide enough: it needs 3 nodes, and the widest has 2" in served.why(
        three
    )


def test_drains_apply_to_nodes_that_join_later(served):
    served.serve()
    served.flux("resource", "drain", f"{HOST},elsewhere", "a bad disk")
    assert "elsewhere" in served.run("flux", "resource", "drain").stderr
    job = served.flux("submit", "true")
    first = served.join()
    assert f"{HOST}, rank 1, is drained (a bad disk)" in served.why(job)
    served.flux("resource", "undrain", f"{HOST},elsewhere")
    served.flux("job", "status", job)
    assert not served.run("flux", "resource", "drain").stderr

    served.flux("resource", "drain", "1")
    served.join()
    assert served.ranks("drained") == [1]
    served.leave(first)
    assert served.ranks("drained") == [] and served.ranks("avail") == [2]


def test_the_configuration_applies_to_nodes_that_join_later(served, tmp_path):
    (tmp_path / "site.toml").write_text(f"""
        resource.exclude = "1"
        resource.config = [{{ hosts = "{HOST}", cores = "0,9999", properties = ["ssd"] }}]
    """)
    served.serve("-c", tmp_path / "site.toml")
    assert "unsatisfiable" in served.run("flux", "submit", "--requires=sdd", "true").stderr
    job = served.flux("submit", "--requires=ssd", "true")
    served.join(), served.join()
    served.flux("job", "status", job)
    assert served.field(job, "ranks") == "2"
    assert served.flux("resource", "list", "-s", "all", "-no", "{ncores} {properties}") == "1 ssd"


def test_a_host_can_be_excluded_by_name(served):
    served.serve("--run-jobs", f"--conf=resource.exclude={HOST}")
    served.join()
    assert served.ranks("exclude") == [0, 1]


def test_the_leader_runs_jobs_when_asked(served):
    served.serve("--run-jobs")
    assert served.flux("run", "flux", "getattr", "rank") == "0"


def test_a_detached_node_keeps_its_job_and_gets_no_other(served):
    served.serve()
    node = served.join()
    running = served.flux("submit", "-N1", "--exclusive", *UNTIL_GO)
    served.flux("job", "wait-event", running, "start")
    node.send_signal(signal.SIGSTOP)
    try:
        leader = psutil.Process(served.broker_pid(0))
        os.kill(leader.pid, signal.SIGKILL)
        assert_ends(leader)
        served.serve()
        waiting = served.flux("submit", "true")
        assert served.ranks("offline") == served.ranks("allocated") == [1]
        assert f"{HOST} is offline" in served.why(waiting)
    finally:
        node.send_signal(signal.SIGCONT)
    until(lambda: 1 in served.ranks("online"))
    for module in ("resource", "sched"):
        assert "waits for resources" in served.why(waiting)
        served.flux("module", "reload", module)
    assert "waits for resources" in served.why(waiting)
    (served.directory / "go").touch()
    served.flux("job", "status", running, waiting)
