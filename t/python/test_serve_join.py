"""flux serve and flux join, as real processes on loopback."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import zmq
from instance import TIMEOUT
from waiting import assert_ends, is_gone, until

import flux
from flux_common.constants import FLUX_RPC_STREAMING
from flux_common.host.contact import read_contact, write_contact
from flux_common.protocol.membership import Leave, decoded_change

LOOPBACK = "-Stbon.interface-hint=lo"
UNTIL_GO = "touch started; until [ -e go ]; do sleep 0.05; done; echo done"


class Campaign:
    def __init__(self, home):
        self.home = home
        self.directory = home / "state"
        self.uri = f"dir:{self.directory}"
        self.leaders = []
        self.nodes = []

    def run(self, *args, **options):
        return subprocess.run(
            ["flux", *map(str, args)],
            env=os.environ | {"FLUX_URI": self.uri},
            cwd=self.home,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
            **options,
        )

    def flux(self, *args, **options):
        result = self.run(*args, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def serve(self, *args, **options):
        self.flux("serve", LOOPBACK, *args, self.directory, **options)
        self.leaders.append(psutil.Process(read_contact(self.directory).pid))
        return self.leaders[-1]

    def join(self, *options, launcher=(), command=("flux",)):
        log = self.home / f"node{len(self.nodes)}.log"
        with log.open("w") as file:
            node = subprocess.Popen(
                [*launcher, *command, "join", LOOPBACK, *options, self.directory],
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )
        node.said = log.read_text
        self.nodes.append(node)
        return node

    def members(self):
        with flux.Flux(self.uri) as handle:
            changes = handle.rpc("overlay.members", None, 0, FLUX_RPC_STREAMING)
            return decoded_change(changes.wait_for(TIMEOUT).get())

    def wait_for_ranks(self, *ranks):
        until(lambda: set(self.members().up) == {0, *ranks})
        return self.members().up

    def start_job(self, *options):
        jobid = self.flux("submit", *options, "sh", "-c", UNTIL_GO)
        until((self.home / "started").exists)
        return jobid

    def finish_job(self, jobid):
        (self.home / "go").touch()
        assert set(self.flux("job", "attach", jobid).split()) == {"done"}
        assert self.flux("job", "eventlog", jobid).count(" alloc") == 1

    def end(self):
        for leader in self.leaders:
            with suppress(psutil.NoSuchProcess):
                leader.resume()
        self.run("shutdown")
        for leader in self.leaders:
            with suppress(psutil.NoSuchProcess):
                leader.kill()
        for node in self.nodes:
            node.terminate()
            node.wait(TIMEOUT)
        for log in [*self.home.glob("*.log"), *self.directory.glob("log")]:
            assert "internal error" not in log.read_text() and "Traceback" not in log.read_text()


@pytest.fixture
def campaign(tmp_path):
    yield (running := Campaign(tmp_path))
    running.end()


def test_a_leader_keeps_nothing_of_its_caller(campaign):
    reading, writing = os.pipe()
    leader = campaign.serve(pass_fds=[writing])
    os.close(writing)
    os.set_blocking(reading, False)
    assert os.read(reading, 1) == b""
    os.close(reading)
    assert os.getsid(leader.pid) not in (os.getsid(0), leader.pid)
    assert str(campaign.directory) not in campaign.flux("getattr", "local-uri")
    assert campaign.flux("getattr", "statedir") == str(campaign.directory)


def test_serving_twice_leaves_the_first_alone(campaign):
    leader = campaign.serve()
    again = campaign.run("serve", campaign.directory)
    assert again.returncode == 0
    assert f"served already, by process {leader.pid}" in again.stderr
    assert campaign.flux("getattr", "broker.pid") == str(leader.pid)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["serve", "file"], "not a directory"),
        (["serve", ""], "DIR is empty"),
        (["serve", "dir:"], "must be followed by the directory"),
        (["serve", "--grace=soon", "state"], "not a duration"),
        (["serve", "-Stbon.interface-hint=nothing0", "state"], "matches nothing"),
        (["serve", LOOPBACK, "damaged"], "kvs.sqlite is damaged"),
        (["join", "missing"], "does not exist"),
        (["join", "damaged"], "is not served"),
        (["join", "--idle-timeout=0", "state"], "above zero"),
    ],
)
def test_a_failure_to_start_is_one_line_on_the_terminal(campaign, words, complaint):
    (campaign.home / "file").touch()
    (campaign.home / "damaged").mkdir()
    (campaign.home / "damaged/kvs.sqlite").touch()
    result = campaign.run(*words)
    assert result.returncode == 1
    assert complaint in result.stderr and result.stderr.count("\n") == 1


def test_a_uri_names_the_same_directory_as_it_does_for_a_client(campaign, monkeypatch):
    campaign.serve()
    monkeypatch.setenv("HOME", str(campaign.home))
    campaign.flux("join", LOOPBACK, "--idle-timeout=0.1s", "dir:~/state")
    assert "served already" in campaign.run("serve", LOOPBACK, "dir:~/state").stderr


def test_a_directory_that_flux_start_holds_is_not_served(campaign):
    held = campaign.run("start", "-Sstatedir=state", "flux", "serve", "state")
    assert held.returncode == 1 and "in use by another instance" in held.stderr


def test_a_leader_in_the_foreground_waits_for_its_predecessor_and_takes_sigterm(campaign):
    first = campaign.serve()
    campaign.join()
    ignoring = f"trap '' TERM; {UNTIL_GO}"
    campaign.flux("submit", "sh", "-c", ignoring)
    until((campaign.home / "started").exists)
    campaign.flux("shutdown", "--background")
    command = ["flux", "serve", LOOPBACK, "--foreground", campaign.directory]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as second:
        campaign.leaders.append(psutil.Process(second.pid))
        assert any("serving" in line for line in second.stderr)
        assert_ends(first)
        assert campaign.flux("getattr", "broker.pid") == str(second.pid)
        second.terminate()
        assert second.wait(TIMEOUT) == 0


def test_a_node_has_the_leaders_settings_and_ends_with_the_instance(campaign):
    campaign.serve("--conf=exec.kill-timeout=7s", "-Sproject=fusion", "--grace=3m")
    node = campaign.join("--allocation=seven")
    script = "flux config get exec.kill-timeout; flux getattr project; flux getattr broker.grace"
    assert campaign.flux("run", "sh", "-c", script).split() == ["7s", "fusion", "3m"]
    assert campaign.members().up[1].allocation == "seven"
    campaign.flux("shutdown")
    assert node.wait(TIMEOUT) == 0
    assert "has no leader" in campaign.run("join", campaign.directory).stderr
    campaign.serve()
    assert campaign.members().detached == []


def test_ranks_are_never_used_again_and_those_that_left_are_forgotten(campaign):
    leader = campaign.serve()
    node = campaign.join()
    campaign.wait_for_ranks(1)
    node.terminate()
    assert node.wait(TIMEOUT) == 0
    campaign.wait_for_ranks()
    assert campaign.members()._replace(up={}) == ({}, [], {}, {})
    stored = json.loads(campaign.flux("kvs", "get", "checkpoint.nodes"))
    assert stored == {"epoch": 1, "next_rank": 2, "expected": [], "nodes": []}
    leader.kill()
    campaign.serve()
    node = campaign.join()
    campaign.wait_for_ranks(2)
    assert campaign.flux("getattr", "size") == "3"
    with flux.Flux(campaign.uri) as handle:
        handle.rpc("broker.leave", Leave("of a test"), 2).get()
    assert node.wait(TIMEOUT) == 0
    assert "leaving, because of a test" in node.said()


@pytest.mark.parametrize("ending", ["kill", "terminate", "keep-running"])
def test_a_job_and_events_outlive_the_leader(campaign, ending):
    leader = campaign.serve()
    campaign.join()
    jobid = campaign.start_job()
    for _ in range(3):
        campaign.flux("event", "pub", "earlier")
    with flux.Flux(campaign.flux("exec", "-r1", "printenv", "FLUX_URI")) as on_node:
        on_node.event_subscribe("later")
        if ending == "keep-running":
            campaign.flux("shutdown", "--keep-running")
        else:
            getattr(leader, ending)()
        campaign.serve()
        campaign.wait_for_ranks(1)
        campaign.flux("event", "pub", "later")
        assert on_node.event_recv().topic == "later"
    campaign.finish_job(jobid)


def test_a_job_outlives_a_leader_that_stalls(campaign):
    leader = campaign.serve("-Stbon.peer-timeout=3s")
    node = campaign.join()
    jobid = campaign.start_job()
    leader.suspend()
    until(lambda: "waiting up to" in node.said())
    leader.resume()
    until(lambda: "there is a leader again" in node.said())
    campaign.finish_job(jobid)


def test_with_no_leader_requests_fail_and_after_the_grace_tasks_are_killed(campaign):
    leader = campaign.serve("--grace=3s")
    node = campaign.join()
    campaign.flux("submit", "sh", "-c", "echo $$ $FLUX_URI >new; mv new task; exec sleep 600")
    until((campaign.home / "task").exists)
    pid, uri = (campaign.home / "task").read_text().split()
    task = psutil.Process(int(pid))
    with flux.Flux(uri) as on_node:
        leader.kill()
        for _ in "the first waits for the loss to be noticed", "the second fails at once":
            with pytest.raises(OSError) as failure:
                on_node.rpc("kvs.ping").wait_for(TIMEOUT).get()
            assert failure.value.errno == errno.EHOSTUNREACH
    assert node.wait(TIMEOUT) == 1
    assert "no leader for 3s" in node.said()
    assert is_gone(task)


def test_a_node_that_returns_too_late_is_evicted(campaign):
    leader = campaign.serve()
    node = campaign.join()
    campaign.wait_for_ranks(1)
    campaign.flux("run", "true")
    node.send_signal(signal.SIGSTOP)
    try:
        leader.kill()
        campaign.serve("-Stbon.peer-timeout=5s")
        assert campaign.members().down[1].cores > 0
        until(lambda: not campaign.members().detached)
    finally:
        node.send_signal(signal.SIGCONT)
    assert node.wait(TIMEOUT) == 1
    assert "declared this broker lost" in node.said()
    assert set(campaign.members().up) == {0}


def test_a_shutdown_names_the_nodes_that_it_could_not_tell(campaign):
    leader = campaign.serve()
    node = campaign.join()
    host = campaign.wait_for_ranks(1)[1].host
    campaign.flux("run", "true")  # A node is stored before its first job.
    node.send_signal(signal.SIGSTOP)
    try:
        leader.kill()
        campaign.serve()
        assert f"out of touch at the shutdown: {host}." in campaign.run("shutdown").stderr
    finally:
        node.kill()


def test_a_node_leaves_in_time_for_its_tasks_to_save(campaign):
    campaign.serve()
    script = "trap 'touch saved; exit' TERM; sleep 600 & wait"
    campaign.flux("submit", "sh", "-c", script)
    node = campaign.join("--time-limit=12s")
    assert 0 < campaign.wait_for_ranks(1)[1].ends_at - time.time() < 8
    assert node.wait(TIMEOUT) == 0
    assert "its time is up" in node.said() and (campaign.home / "saved").exists()


def test_a_flux_job_joins_as_a_subtree_that_heals_and_follows_its_limit(campaign, start):
    leader, outer = campaign.serve(), start("-s3")
    command = ["flux", "join", LOOPBACK, "-Stbon.topo=kary:1", campaign.directory]
    jobid = outer.flux("submit", "-N3", "-t1h", "-o", "exit-timeout=none", *command)
    up = campaign.wait_for_ranks(1, 2, 3)
    assert [(up[r].parent, up[r].group, up[r].group_size) for r in (1, 2, 3)] == [
        (parent, 1, 3) for parent in (0, 1, 2)
    ]
    assert all(3400 < up[rank].ends_at - time.time() < 3600 for rank in (1, 2, 3))
    outer.flux("update", jobid, "duration=2h")
    until(lambda: campaign.members().up[3].ends_at - time.time() > 7000)
    assert campaign.flux("run", "-N3", "sh", "-c", "echo $FLUX_ENCLOSING_ID") == ""

    running = campaign.start_job("-N2", "--requires=rank:2-3")
    leader.kill()
    campaign.serve()
    campaign.wait_for_ranks(1, 2, 3)
    os.kill(int(campaign.flux("exec", "-r1", "flux", "getattr", "broker.pid")), signal.SIGKILL)
    assert campaign.wait_for_ranks(2, 3)[2].parent == 0
    campaign.finish_job(running)


def test_a_node_follows_slurms_limit(campaign):
    campaign.serve()
    (squeue := campaign.home / "squeue").write_text(f"#!/bin/sh\ncat {campaign.home}/left\n")
    squeue.chmod(0o755)
    (left := campaign.home / "left").write_text("1:00:00")
    slurm = ["env", "SLURM_JOB_ID=7", f"PATH={campaign.home}:{os.environ['PATH']}"]
    node = campaign.join("-Sresource.batch-poll=1s", launcher=slurm)
    assert 3400 < campaign.wait_for_ranks(1)[1].ends_at - time.time() < 3600
    left.write_text("0:05")
    assert node.wait(TIMEOUT) == 0
    assert "its time is up" in node.said()


def test_an_idle_group_leaves_together(campaign, start):
    campaign.serve()
    jobid = campaign.flux("submit", "-N3", "true")
    command = ["flux", "join", LOOPBACK, "--idle-timeout=3s", campaign.directory]
    start("-s3").flux("run", "-N3", *command)
    campaign.flux("job", "status", jobid)
    until(lambda: campaign.members().up.keys() == {0})
    assert campaign.members().detached == []


def test_another_secret_is_refused(campaign):
    campaign.serve()
    (copy := campaign.home / "copy").mkdir()
    write_contact(copy, read_contact(campaign.directory))
    (copy / "secret").write_bytes(b"\n".join(zmq.curve_keypair()))
    result = campaign.run("join", copy)
    assert result.returncode == 1 and "is not the leader's" in result.stderr
    assert campaign.flux("getattr", "size") == "1"


def test_a_node_waits_for_a_leader_that_was_killed(campaign):
    campaign.serve().kill()
    impatient = campaign.run("join", "-Sbroker.quorum-timeout=1s", campaign.directory)
    assert impatient.returncode == 1 and "does not answer at tcp://" in impatient.stderr
    node = campaign.join()
    until(lambda: "waiting" in node.said())
    campaign.serve()
    campaign.flux("run", "true")


def of_protocol(version):
    code = (
        f"import sys, runpy, flux_common.protocol.membership as m; m.VERSION = {version}; "
        f"runpy.run_path({shutil.which('flux')!r}, run_name='__main__')"
    )
    return [sys.executable, "-c", code]


def test_releases_with_different_protocols_say_so_and_lose_no_job(campaign):
    leader = campaign.serve()
    newer = campaign.join(command=of_protocol(99))
    assert newer.wait(TIMEOUT) == 1
    assert "has 99: use one release everywhere" in newer.said()

    node = campaign.join()
    jobid = campaign.start_job()
    leader.kill()
    command = [*of_protocol(99), "serve", LOOPBACK, campaign.directory]
    subprocess.run(command, check=True, timeout=TIMEOUT)
    campaign.leaders.append(psutil.Process(read_contact(campaign.directory).pid))
    until(lambda: "protocol has version 99" in node.said())
    campaign.flux("shutdown", "--keep-running")
    campaign.serve()
    campaign.finish_job(jobid)
