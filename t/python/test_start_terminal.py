"""flux start and flux proxy on a terminal, where the keyboard signals a whole process group."""

import os
import pty

import psutil
import pytest


class Terminal:
    def __init__(self, *command):
        environment = {**os.environ, "SHELL": "/bin/sh", "PS1": "ready> "}
        self.pid, self._master = pty.fork()
        if not self.pid:
            os.execvpe(command[0], command, environment)
        self._seen = b""

    def type(self, text):
        os.write(self._master, text.encode())

    def expect(self, text):
        while text.encode() not in self._seen:
            self._seen += os.read(self._master, 4096)
        self._seen = self._seen.partition(text.encode())[2]

    def hang_up(self):
        os.close(self._master)

    def exit_code(self):
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


@pytest.mark.parametrize("options", [[], ["-s2"]])
def test_ctrl_c_in_the_shell_ends_only_its_command(options):
    terminal = Terminal("flux", "start", *options)
    terminal.expect("ready> ")
    terminal.type("sh -c 'echo $((6 * 7)); exec sleep 300'\n")
    terminal.expect("42")
    terminal.type("\x03")
    terminal.expect("ready> ")
    terminal.type("flux run sh -c 'exit 9'; exit\n")
    assert terminal.exit_code() == 9


def test_ctrl_c_reaches_a_program_once_and_the_instance_lives_on():
    script = "trap 'n=$((n + 1))' INT; echo armed; read _; flux run -N2 true; exit $((n + $?))"
    terminal = Terminal("flux", "start", "-s2", "sh", "-c", script)
    terminal.expect("armed")
    terminal.type("\x03\n")
    assert terminal.exit_code() == 1


@pytest.mark.parametrize("options", [[], ["-s2"]])
def test_closing_the_terminal_ends_the_instance(options, tmp_path_factory):
    rundir = tmp_path_factory.mktemp("r") / "run"
    terminal = Terminal("flux", "start", f"--rundir={rundir}", *options)
    terminal.expect("ready> ")
    terminal.hang_up()
    assert terminal.exit_code() >= 0  # The shell's own, and not our death by SIGHUP.
    assert not rundir.exists()


def test_ctrl_z_stops_every_broker_and_fg_resumes_them():
    terminal = Terminal("sh", "-i")
    terminal.expect("ready> ")
    terminal.type("flux start -s3 sh -c 'echo $((6 * 7)); read _; flux run -N3 true'\n")
    terminal.expect("42")
    terminal.type("\x1a")
    terminal.expect("ready> ")
    (start,) = psutil.Process(terminal.pid).children()
    assert len(start.children()) == 3
    for broker in start.children():
        # A signal takes effect when the process next runs.
        while broker.status() != psutil.STATUS_STOPPED:
            os.sched_yield()
    terminal.type("fg; exit\n\n")
    assert terminal.exit_code() == 0


def test_proxy_gives_a_shell_in_the_instance(start):
    terminal = Terminal("flux", "proxy", start("-s3").uri())
    terminal.expect("ready> ")
    terminal.type("exit $(flux getattr size)\n")
    assert terminal.exit_code() == 3
