"""A command on a real terminal, for a test to type at."""

import fcntl
import os
import re
import select
import struct
import subprocess
import termios

import pytest
from instance import TIMEOUT

PROMPT = "ready> "


class Terminal:
    def __init__(self, *command, cwd=None, **variables):
        self._master, inner = os.openpty()
        self._seen = b""
        self.resize(31, 101)
        self.first_modes = self.modes()
        ours = {"SHELL": "/bin/sh", "PS1": PROMPT, "TERM": "xterm", "LC_ALL": "C.UTF-8"}
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *command],
            **dict.fromkeys(("stdin", "stdout", "stderr"), inner),
            cwd=cwd,
            env={"PATH": os.environ["PATH"], **ours, **variables},
        )
        os.close(inner)

    def modes(self):
        return termios.tcgetattr(self._master)

    def resize(self, rows, columns):
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, keys):
        os.write(self._master, keys.encode())

    def expect(self, pattern):
        """Reads on to the end of a match, and returns it."""
        while not (match := re.search(pattern.encode(), self._seen)):
            try:
                if not select.select([self._master], [], [], TIMEOUT)[0]:
                    raise TimeoutError
                self._seen += os.read(self._master, 1 << 16)
            except OSError as error:
                pytest.fail(f"{pattern} did not appear in {self._seen[-2000:]!r}: {error!r}")
        self._seen = self._seen[match.end() :]
        return match

    def exit_code(self):
        return self.process.wait(TIMEOUT)

    def hang_up(self):
        """Returns the exit code."""
        if self._master is not None:
            os.close(self._master)
            self._master = None
        return self.exit_code()
