"""Reaches a broker on another host through a *relay*: a process with a socket as its stdio.

The relay first writes a greeting: a marker, then 0, or an errno and a sentence. What comes before
the marker was printed by the user's shell start-up files, and is skipped.
"""

import errno
import os
import signal
import socket
import subprocess
import threading
from collections import deque
from typing import IO

_MARKER = b"\0flux-relay "
_MAX_BYTES_BEFORE_GREETING = 1 << 20


def greeting(errnum: int = 0, sentence: str = "") -> bytes:
    status = f"{errnum} {sentence}" if errnum else "0"
    return _MARKER + os.fsencode(status.replace("\n", " ")) + b"\n"


def start(command: list[str], if_silent: str, own_session: bool = False) -> socket.socket:
    """A socket that leads to the broker. Closing it ends the relay.

    ``if_silent`` is the error's sentence when the relay ends without a word.
    """
    ours, theirs = socket.socketpair()
    ours.setblocking(True)
    with theirs:
        theirs.setblocking(True)
        stdio = theirs.fileno()
        relay = subprocess.Popen(
            command,
            stdin=stdio,
            stdout=stdio,
            stderr=subprocess.PIPE,
            start_new_session=own_session,
        )
    last_errors: deque[bytes] = deque(maxlen=3)
    reaper = threading.Thread(
        target=_reap, args=(relay, relay.stderr, last_errors), name="relay", daemon=True
    )
    reaper.start()
    try:
        status = _read_greeting(ours)
        if status == "0":
            return ours
        if status is None:
            # A shared master connection keeps ssh's standard error open, so the wait is bounded.
            reaper.join(2)
            reason = b" ".join(line.strip() for line in list(last_errors)).decode(errors="replace")
            status = f"{errno.EHOSTUNREACH} {reason or if_silent}"
        number, _, sentence = status.partition(" ")
        raise OSError(int(number), sentence)
    except BaseException:
        ours.close()
        relay.terminate()
        raise


def _reap(relay: "subprocess.Popen[bytes]", errors: IO[bytes], last_errors: deque[bytes]) -> None:
    # Signals are meant for the user's program, so this thread must not take them.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    with errors:
        for line in errors:
            last_errors.append(line)
    relay.wait()


def _read_greeting(connection: socket.socket) -> str | None:
    """Reads a byte at a time, since what follows the greeting is for the handle."""
    line = bytearray()
    for _ in range(_MAX_BYTES_BEFORE_GREETING):
        if not (byte := connection.recv(1)):
            break
        if byte != b"\n":
            line += byte
        elif _MARKER in line:
            return os.fsdecode(bytes(line.partition(_MARKER)[2]))
        else:
            line.clear()
    return None
