"""``flux run`` on a real terminal."""

import fcntl
import os
import select
import struct
import subprocess
import termios

import pytest


class Terminal:
    def __init__(self, instance, *args):
        self.master, self.slave = os.openpty()
        self.resize(31, 101)
        self.modes = termios.tcgetattr(self.slave)
        self.process = subprocess.Popen(
            ["setsid", "--ctty", "flux", "run", *args],
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.slave),
            env={**os.environ, "FLUX_URI": instance.uri(), "PS1": "ready>"},
        )
        self._screen = b""

    def resize(self, rows, columns):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, keys):
        os.write(self.master, keys.encode())

    def expect(self, text):
        while text.encode() not in self._screen:
            assert select.select([self.master], [], [], 60)[0], self._screen
            self._screen += os.read(self.master, 4096)
        self._screen = self._screen.partition(text.encode())[2]

    def close(self):
        self.process.terminate()
        self.process.wait()
        os.close(self.master)
        os.close(self.slave)


@pytest.fixture
def run(instance):
    opened = []
    yield lambda *args: opened.append(Terminal(instance, *args)) or opened[-1]
    for terminal in opened:
        terminal.close()


def test_an_interactive_shell_has_our_keys_and_our_size_and_leaves_our_modes(run):
    terminal = run("-N2", "-o", "pty.interactive", "-o", "exit-timeout=none", "sh")
    terminal.expect("ready>")
    terminal.type("stty size\n")
    terminal.expect("31 101")
    terminal.resize(40, 120)
    terminal.type("until [ \"$(stty size)\" = '40 120' ]; do :; done; echo re$()sized\n")
    terminal.expect("resized")
    terminal.type("sh -c 'echo a$()sleep; exec sleep 600'\n")
    terminal.expect("asleep")
    terminal.type("\x03")
    terminal.expect("ready>")
    terminal.type("sleep 600 & exit 7\n")
    assert terminal.process.wait(60) == 7
    assert termios.tcgetattr(terminal.slave) == terminal.modes


def test_two_interrupts_cancel_a_job(run):
    terminal = run("sh", "-c", "echo begun; exec sleep 600")
    terminal.expect("begun")
    terminal.type("\x03")
    terminal.expect("one more ctrl-C")
    terminal.type("\x03")
    terminal.expect("interrupted by ctrl-C")
    assert terminal.process.wait(60) == 143


def test_an_interrupt_and_a_stop_leave_the_job_running(run, instance):
    terminal = run("sh", "-c", "echo begun; exec sleep 600")
    terminal.expect("begun")
    terminal.type("\x03")
    terminal.expect("one more ctrl-C")
    terminal.type("\x1a")
    assert terminal.process.wait(60) == 0
    jobid = instance.flux("job", "last")
    assert instance.flux("jobs", "-no", "{state}", jobid) == "RUN"
    instance.flux("cancel", jobid)
