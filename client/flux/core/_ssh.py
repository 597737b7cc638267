"""Reaches a broker on another host: ssh runs ``flux relay`` there, with a socket as its stdio.

The relay first writes ``GREETING`` and a line: 0, or an errno and a sentence. What comes before
the greeting was printed by the user's shell start-up files, and is skipped.
"""

import errno
import os
import re
import shlex
import signal
import socket
import subprocess
import sysconfig
import threading
from collections import deque
from typing import IO

from flux_common.errors import invalid

GREETING = b"\0flux-relay "

# No user or host starts with a dash, so none can pass for an option of ssh.
_AUTHORITY = re.compile(r"(\w[\w.@-]*@)?(?:(\w[\w.-]*)|\[([0-9a-fA-F:.]+)\])(?::([0-9]{1,5}))?")
_MAX_BYTES_BEFORE_GREETING = 1 << 20
# Ctrl-C is for the program that we serve, which may still need its connection. ssh stays in our
# process group all the same, so that it can ask for a password.
_IGNORING_CTRL_C = ["/bin/sh", "-c", 'trap "" INT; exec "$@"', "flux"]


def relay(authority: str, path: str, *options: str) -> socket.socket:
    """A socket that leads to the broker. Closing it ends ssh."""
    command = _command(authority, ["relay", *options, "--", path])
    ours, theirs = socket.socketpair()
    ours.setblocking(True)
    with theirs:
        theirs.setblocking(True)
        stdio = theirs.fileno()
        ssh = subprocess.Popen(command, stdin=stdio, stdout=stdio, stderr=subprocess.PIPE)
    last_errors: deque[bytes] = deque(maxlen=3)
    reaper = threading.Thread(
        target=_reap, args=(ssh, ssh.stderr, last_errors), name="ssh", daemon=True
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
            status = f"{errno.EHOSTUNREACH} {reason or 'ssh did not start flux relay'}"
        number, _, sentence = status.partition(" ")
        raise OSError(int(number), f"Unable to connect to Flux on {authority}: {sentence}")
    except BaseException:
        ours.close()
        ssh.terminate()
        raise


def remote_flux() -> list[str]:
    """Clusters share their file systems, so flux is most likely where ours is."""
    if named := os.environ.get("FLUX_SSH_RCMD"):
        return [shlex.quote(named)]
    return ["env", f'PATH={shlex.quote(sysconfig.get_path("scripts"))}:"$PATH"', "flux"]


def _command(authority: str, words: list[str]) -> list[str]:
    if not (match := _AUTHORITY.fullmatch(authority)):
        raise invalid(f"{authority!r} in a URI is not [USER@]HOST[:PORT]")
    user, name, address, port = match.groups()
    return [
        *_IGNORING_CTRL_C,
        os.environ.get("FLUX_SSH") or "ssh",
        *(["-p", port] if port else []),
        f"{user or ''}{name or address}",
        " ".join([*remote_flux(), shlex.join(words)]),
    ]


def _reap(ssh: "subprocess.Popen[bytes]", errors: IO[bytes], last_errors: deque[bytes]) -> None:
    # Signals are meant for the user's program, so this thread must not take them.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    with errors:
        for line in errors:
            last_errors.append(line)
    ssh.wait()


def _read_greeting(connection: socket.socket) -> str | None:
    """Reads a byte at a time, since what follows the greeting is for the handle."""
    line = bytearray()
    for _ in range(_MAX_BYTES_BEFORE_GREETING):
        if not (byte := connection.recv(1)):
            break
        if byte != b"\n":
            line += byte
        elif GREETING in line:
            return os.fsdecode(bytes(line.partition(GREETING)[2]))
        else:
            line.clear()
    return None
