"""What the submitting commands do on a real terminal, and what they load to do it."""

import fcntl
import os
import re
import struct
import subprocess
import termios

import pytest

import flux.job


class Terminal:
    def __init__(self, instance, *command):
        self._master, slave = os.openpty()
        self._seen = b""
        self.resize(24, 80)
        environment = {"FLUX_URI": instance.uri(), "SHELL": "/bin/sh", "PS1": "ready> "}
        self.process = subprocess.Popen(
            ["setsid", "--ctty", "--wait", *command],
            **dict.fromkeys(("stdin", "stdout", "stderr"), slave),
            env={"PATH": os.environ["PATH"], "TERM": "xterm", "LC_ALL": "C.UTF-8", **environment},
            cwd=instance.directory,
        )
        os.close(slave)

    def resize(self, rows, columns):
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, keys):
        os.write(self._master, keys.encode())

    def expect(self, pattern):
        while not (match := re.search(pattern.encode(), self._seen)):
            try:
                self._seen += os.read(self._master, 4096)
            except OSError:
                pytest.fail(f"{pattern} did not appear in {self._seen!r}")
        self._seen = self._seen[match.end() :]
        return match

    def echoes(self):
        return bool(termios.tcgetattr(self._master)[3] & termios.ECHO)

    def close(self):
        os.close(self._master)
        self.process.wait()


@pytest.fixture
def terminal(instance):
    opened = []
    yield lambda *command: opened.append(Terminal(instance, *command)) or opened[-1]
    for each in opened:
        each.close()


def test_alloc_gives_an_interactive_shell(terminal):
    shell = terminal("flux", "alloc", "-N2")
    shell.expect("ready> ")
    shell.type("echo level $(flux getattr instance-level) size $(flux getattr size) $(stty size)\n")
    shell.expect(r"(?s)level 1 size 2 24 80.*ready> ")
    shell.type("sh -c 'echo $((6 * 7)); exec sleep 300'\n")
    shell.expect("42")
    shell.type("\x03")
    shell.expect("ready> ")
    shell.resize(30, 100)
    shell.type("until stty size | grep ^30; do :; done; flux run -N2 echo $((7 * 8)); exit 3\n")
    shell.expect(r"(?s)30 100.*56.*56")
    assert shell.process.wait() == 3
    assert shell.echoes()


def test_redirected_output_of_alloc_is_left_as_it_is(terminal, instance):
    assert terminal("sh", "-c", "flux alloc -n1 echo plain >out").process.wait() == 0
    assert (instance.directory / "out").read_bytes() == b"plain\n"


def test_interrupting_alloc_in_the_background_cancels_its_job(terminal, handle):
    waiting = terminal("flux", "alloc", "--bg", "-v", "-n1", "--urgency=hold")
    jobid = flux.job.JobID(waiting.expect(r"jobid: (\S+)\r")[1].decode())
    waiting.type("\x03")
    assert waiting.process.wait() == 130
    assert flux.job.result(handle, jobid).result == "CANCELED"


def test_progress_shows_counts_rate_and_time_left(terminal, instance):
    os.mkfifo(instance.directory / "gate")
    script = "test {cc} = 2 && cat gate; exit $(({cc} == 3))"
    bar = terminal("flux", "submit", "--cc=1-4", "--watch", "--progress", "sh", "-c", script)
    bar.expect(r"PD:0 R:1 CD:2 F:1 [^\r]* 75\.0% +[\d.]+ job/s \d:\d\d:\d\d left")
    (instance.directory / "gate").write_text("output\n")
    bar.expect(r"\r\x1b\[Koutput\r\n")
    bar.expect(r"PD:0 R:0 CD:3 F:1 [^\r]*100\.0%")
    assert bar.process.wait() == 1


def test_progress_without_waiting_counts_submissions(terminal):
    bar = terminal("flux", "bulksubmit", "--progress", "--jps", "true", ":::", "a", "b")
    bar.expect(r"Submitted 2 [^\r]*100\.0%")


def test_a_plain_submission_loads_nothing_heavy(instance):
    result = instance.run("env", "PYTHONPROFILEIMPORTTIME=1", "flux", "submit", "true")
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"rich", "pydantic", "asyncio", "zmq", "psutil", "yaml"}
