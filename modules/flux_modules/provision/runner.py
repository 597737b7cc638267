"""A helper that runs one command of a batch system, so that the broker's loop never waits for it.

It reads one frame, a ``Command``, and answers with one, an ``Outcome``. When the broker hangs up or
dies, the helper exits, and its keeper kills the command. So a dead leader submits nothing later.
"""

import os
import signal
import socket
import subprocess
import threading
from typing import NamedTuple

from flux_common.errors import describe
from flux_common.protocol.wire import FrameReader, frame, loads
from flux_modules.provision.batch import Command

_MAX_COMPLAINT = 1000
_MAX_OUTPUT = 1 << 20


class Outcome(NamedTuple):
    output: str = ""
    #: Why it failed, on one line and in its own words if it had any. Empty if it succeeded.
    error: str = ""
    #: False if it was cut short, so that nobody knows what it has done.
    finished: bool = True


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    broker, reader = socket.socket(fileno=descriptor), FrameReader()

    def answer(body: bytes) -> None:
        broker.sendall(frame(_run(Command(*loads(body)))))

    while data := broker.recv(1 << 16):
        for body in reader.feed(data):
            threading.Thread(target=answer, args=[body]).start()
    os._exit(0)


def _run(command: Command) -> Outcome:
    try:
        # A batch system may ask for the size of its script, or open it again, so this is no pipe.
        with open(os.memfd_create("script"), "w+b") as stdin:
            stdin.write(os.fsencode(command.stdin))
            stdin.seek(0)
            result = subprocess.run(
                command.words,
                cwd=command.cwd if command.needs_cwd or os.path.isdir(command.cwd) else "/",
                env=command.environment,
                stdin=stdin,
                capture_output=True,
            )
    except (OSError, ValueError) as error:
        return Outcome(error=f"cannot run {command.words[0]}: {describe(error)}")
    lines = os.fsdecode(result.stdout).split("\n")
    output = "\n".join(line for line in lines if command.wanted in line)[-_MAX_OUTPUT:]
    if not result.returncode:
        return Outcome(output)
    silent = f"{command.words[0]} failed with exit code {result.returncode}"
    return Outcome(
        output, one_line(os.fsdecode(result.stderr) or output) or silent, result.returncode > 0
    )


def one_line(text: str) -> str:
    return "; ".join(filter(None, map(str.strip, text.splitlines())))[-_MAX_COMPLAINT:]
