"""A fault in one launch ends that launch alone. The launcher is real, and we play its broker."""

import os
import socket
import subprocess
import sys

import psutil
import pytest
from instance import TIMEOUT
from waiting import is_gone

from flux_common.formats.jobspec.program import Destination, Program
from flux_common.protocol.launcher import Start
from flux_common.protocol.wire import FrameReader, frame, loads

# A planted method fails for as long as a file exists.
LAUNCHER = """
import os, pkgutil, sys
from flux_launcher.main import main
descriptor, place, fault = sys.argv[1:]
if place:
    owner, _, name = place.rpartition(".")
    owner = pkgutil.resolve_name(f"flux_launcher.{owner}")
    usual = getattr(owner, name)
    def planted(*arguments):
        return eval(fault) if os.path.exists("faulty") else usual(*arguments)
    setattr(owner, name, planted)
main(int(descriptor))
"""
BYSTANDER, VICTIM, LATER = 1, 2, 3


def launch(script, **fields):
    program = Program(["/bin/sh", "-c", script], pmi=True, **fields)
    return Start(0, program.encode(), None, {}, jobid=int.from_bytes(os.urandom(4), "big"))[1:]


class Launcher:
    def __init__(self, directory, place="", fault="1 / 0"):
        self.switch = directory / "faulty"
        self.socket, theirs = socket.socketpair()
        self.socket.settimeout(TIMEOUT)
        with theirs:
            command = [sys.executable, "-c", LAUNCHER, str(theirs.fileno()), place, fault]
            self.process = subprocess.Popen(command, pass_fds=[theirs.fileno()], cwd=directory)
        self.reader, self.reports = FrameReader(), []
        attrs = {"rundir": str(directory), "rank": "0", "hostname": "here", "jobid-path": "/"}
        self.socket.sendall(frame({**attrs, "local-uri": "local:///nowhere"}))
        self.order("Start", BYSTANDER, *launch("read line; exit $line"))
        self.wait("Started", BYSTANDER)
        self.switch.touch()

    def order(self, *order):
        self.socket.sendall(frame([order]))

    def wait(self, *start):
        while not (found := [r[2:] for r in self.reports if tuple(r[:2]) == start]):
            data = self.socket.recv(1 << 16)
            assert data, "the launcher has died"
            self.reports += [report for body in self.reader.feed(data) for report in loads(body)]
        return found[0]

    def assert_only_the_victim_fails(self, cause):
        assert cause in self.wait("Failed", VICTIM)[0]
        assert self.wait("Finished", VICTIM)[0] > 0
        self.switch.unlink()
        for process in psutil.Process(self.process.pid).children():
            assert is_gone(process) or process.pid in self.wait("Started", BYSTANDER)[0]
        self.order("SendInput", BYSTANDER, b"7\n", True, None)
        assert self.wait("Finished", BYSTANDER)[0] == 7
        self.order("Start", LATER, *launch("exit 3"))
        assert self.wait("Finished", LATER)[0] == 3
        names = [report[0] for report in self.reports if report[1] == VICTIM]
        assert names.index("Finished") == len(names) - 1

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()
        assert self.process.wait(TIMEOUT) == 0


@pytest.mark.parametrize(
    ("place", "script"),
    [
        ("launch.task_context.TaskContext.__init__", ":"),
        ("launch.task_context.TaskContext.environment", ":"),
        ("system.limits.ResourceLimits.follow", ":"),
        ("launch.local_launch.LocalLaunch._open_streams", "exec sleep 600"),
        ("streams.streams.Streams.connect", "exec sleep 600"),
        ("launch.task_context.TaskContext.redirects", "exec sleep 600"),
        ("streams.streams.Streams.task_exited", ":"),
        ("streams.output.Output._pass_on", "exec yes"),
        ("streams.output.Output._write_whole", "exec yes"),
        ("streams.pmi.Pmi._read", "exec bash -c 'echo cmd=init >&17; exec sleep 600'"),
        ("launch.local_launch.LocalLaunch._tidy", ":"),
        ("system.tmpdirs.ReusedTmpdirs.remove", ":"),
    ],
)
def test_a_planted_fault(tmp_path, place, script):
    with Launcher(tmp_path, place) as launcher:
        launcher.order("Start", VICTIM, *launch(script, stdout=Destination(path=os.devnull)))
        launcher.assert_only_the_victim_fails("division by zero")


@pytest.mark.parametrize(
    ("line", "cause"), [("[object()]", "cannot put that"), ("bytes(33 << 20)", "over the limit")]
)
def test_a_report_that_cannot_be_sent(tmp_path, line, cause):
    with Launcher(tmp_path, "streams.output.data_event", line) as launcher:
        launcher.order("Start", VICTIM, *launch("echo x; exec sleep 600"))
        launcher.assert_only_the_victim_fails(cause)


@pytest.mark.parametrize(
    "order",
    [
        ("SendInput", b"x", False, "no idset"),
        ("Signal", 1.5),
        ("Credit",),
        ("Write", 1, "no stream", b""),
        ("LeaveBarrier",),
        ("UnheardOf",),
    ],
)
def test_an_order_that_makes_no_sense(tmp_path, order):
    with Launcher(tmp_path) as launcher:
        launcher.order("Start", VICTIM, *launch("exec sleep 600"))
        launcher.wait("Started", VICTIM)
        launcher.order(order[0], VICTIM, *order[1:])
        launcher.assert_only_the_victim_fails("cannot go on")


@pytest.mark.parametrize(
    "wire",
    [
        [b"\xff"],
        [launch(":")[0], 5, {}, 1],
        [launch(":")[0], 6, {}, 1],
        launch(":", rlimits=((999, 1),)),
    ],
    ids=["damaged", "bad-environment", "no-environment", "unknown-limit"],
)
def test_a_launch_that_makes_no_sense(tmp_path, wire):
    with Launcher(tmp_path) as launcher:
        launcher.order("KeepEnvironment", 5, "{not JSON")
        launcher.order("Start", VICTIM, *wire)
        launcher.assert_only_the_victim_fails("cannot go on")


def test_a_hostfile_with_an_impossible_name(tmp_path):
    with Launcher(tmp_path) as launcher:
        launcher.order("ReadHostfile", VICTIM, "a\0b")
        assert "null byte" in launcher.wait("Failed", VICTIM)[0]
