"""No task outlives its instance, whichever of our processes are killed or stopped."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from shell_jobs import Jobs
from waiting import assert_ends, is_gone, until

# The daemon leaves both its session and its parent. Only SIGKILL ends either process.
SCRIPT = (
    "trap '' HUP TERM; (setsid sh -c 'echo $$ >{0}.daemon; exec sleep 600' &);"
    "echo $$ >{0}.task; exec sleep 600"
)
MODULE = """
import os, subprocess
def mod_main(handle):
    subprocess.Popen(["sh", "-c", "echo $$ >module.child; exec sleep 600"])
    with open("module.task", "w") as file:
        print(os.getpid(), file=file)
    handle.reactor_run()
"""


@pytest.fixture
def written(tmp_path):
    """Gives the process whose id is in a file, and sees to it that a failed test leaves none."""
    found = []

    def process_in(name):
        path = tmp_path / name
        found.append(psutil.Process(int(until(lambda: path.exists() and path.read_text()))))
        return found[-1]

    yield process_in
    for process in found:
        with suppress(psutil.Error):
            process.kill()


def start_tasks(instance, rank, written):
    """A plain job, one with a terminal, and a command. Returns our processes, and the user's."""
    where = f"--requires=rank:{rank}"
    instance.flux("submit", where, "sh", "-c", SCRIPT.format("plain"))
    instance.flux("submit", where, "-opty", "sh", "-c", SCRIPT.format("pty"))
    instance.flux("exec", f"-r{rank}", "--bg", "sh", "-c", SCRIPT.format("exec"))
    tasks = [written(f"{name}.task") for name in ("plain", "pty", "exec")]
    daemons = [written(f"{name}.daemon") for name in ("plain", "pty", "exec")]
    launchers = [tasks[0].parent(), tasks[2].parent()]
    ours = {
        "launcher": launchers,
        "keeper": [launcher.parent() for launcher in launchers],
        "broker": [psutil.Process(instance.broker_pid(rank))],
        "leader": [psutil.Process(instance.broker_pid(0))],
        "supervisor": [psutil.Process(instance.process.pid)],
    }
    # A task and a daemon have a group each, and a tripwire has two ends.
    until(lambda: aimed_ends(launchers[0]) >= 8)
    until(lambda: aimed_ends(launchers[1]) >= 4)
    return ours, tasks + daemons


def aimed_ends(launcher):
    count = 0
    for path in Path(f"/proc/{launcher.pid}/fdinfo").iterdir():
        with suppress(OSError):
            is_pipe = os.readlink(str(path).replace("fdinfo", "fd")).startswith("pipe:")
            count += is_pipe and bool(int(path.read_text().split()[3], 8) & os.O_ASYNC)
    return count


def strike(ours, killed, stopped):
    """All are stopped first, so that none can react to the death of another."""
    doomed = [process for name in killed.split() for process in ours[name]]
    for process in doomed + [process for name in stopped.split() for process in ours[name]]:
        process.suspend()
        until(lambda: process.status() == psutil.STATUS_STOPPED)  # noqa: B023
    for process in doomed:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.fixture
def roomy(start, tmp_path):
    config = tmp_path / "cores.toml"

    def start_with_cores(size):
        hosts = f"node[0-{size - 1}]" if size else os.uname().nodename
        config.write_text(
            f'[resource]\nnoverify = true\nconfig = [{{ hosts = "{hosts}", cores = "0-3" }}]\n'
        )
        options = [f"-s{size}", f"--test-hosts={hosts}"] if size else []
        return start(*options, f"--config-path={config}")

    return start_with_cores


@pytest.mark.parametrize(
    ("size", "killed", "stopped"),
    [
        (0, "launcher broker", ""),
        (0, "launcher keeper broker", ""),
        (0, "broker", "launcher keeper"),
        (0, "keeper broker", "launcher"),
        (0, "launcher broker", "keeper"),
        (2, "launcher keeper", "broker"),
        (2, "leader supervisor", "broker launcher keeper"),
        (2, "leader", "supervisor broker launcher"),
    ],
)
def test_tasks_and_their_daemons_end(roomy, written, size, killed, stopped):
    instance = roomy(size)
    ours, theirs = start_tasks(instance, max(size - 1, 0), written)
    try:
        strike(ours, killed, stopped)
        assert_ends(*theirs, *ours["launcher"], *ours["keeper"])
    finally:
        for process in ours["supervisor"] + ours["broker"]:
            with suppress(psutil.Error):
                process.resume()


def test_stopped_brokers_end_with_a_killed_supervisor(roomy, written):
    instance = roomy(2)
    instance.flux("submit", "--requires=rank:1", "sh", "-c", "echo $$ >task; exec sleep 600")
    task = written("task")
    brokers = [psutil.Process(instance.broker_pid(rank)) for rank in (0, 1)]
    ours = {"brokers": brokers, "supervisor": [psutil.Process(instance.process.pid)]}
    strike(ours, "supervisor", "brokers")
    assert_ends(task, *brokers)


@pytest.mark.parametrize(("killed", "stopped"), [("keeper broker", "module"), ("broker", "module")])
def test_a_users_module_ends(start, written, tmp_path, killed, stopped):
    (tmp_path / "lasting.py").write_text(MODULE)
    instance = start()
    instance.flux("module", "load", "./lasting.py")
    module, child = written("module.task"), written("module.child")
    keeper = module.parent()
    strike({"module": [module], "keeper": [keeper], "broker": [keeper.parent()]}, killed, stopped)
    assert_ends(module, child, keeper)


def test_the_initial_program_ends_when_its_watchdog_is_killed_with_the_broker(start):
    broker = psutil.Process(start().broker_pid(0))
    watchdogs = until(lambda: [c for c in broker.children() if "read _" in " ".join(c.cmdline())])
    (program,) = until(lambda: [child for child in broker.children() if child.name() == "cat"])
    strike({"both": [*watchdogs, broker]}, "both", "")
    assert_ends(program)


def test_sigterm_to_a_launcher_and_its_keeper_kills_no_task(start, written):
    jobs = Jobs(start())
    with jobs.handle:
        jobid = jobs.submit("echo $$ >task; exec sleep 600")
        task = written("task")
        ours = task.parents()[:2]
        for process in ours:
            os.kill(process.pid, signal.SIGTERM)
        jobs.why(jobid, " sleep ")
        assert not any(map(is_gone, [task, *ours]))
        jobs.cancel(jobid)
