"""The launcher's process. The first frame holds the broker's attributes; the rest hold orders.

It lives as long as its socket. When that closes, for whatever reason, it kills all that it started.
"""

import ctypes
import errno
import gc
import os
import signal
import socket
import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from flux_common.errors import describe
from flux_common.host.leftovers import kill_descendants
from flux_common.protocol.launcher import Launch
from flux_common.protocol.wire import FrameReader, loads
from flux_launcher.launch.local_launch import Shell
from flux_launcher.reporter import Reporter, fault_note
from flux_launcher.state import Node
from flux_launcher.system.children import Children
from flux_launcher.system.loop import Loop

_MAX_HOSTFILE = 4 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Launcher:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._reader = FrameReader()
        self._buffer = memoryview(bytearray(1 << 18))
        self._children = Children()
        self._loop = Loop(self._end_turn)
        self._loop.watch_signals(
            {signal.SIGTERM: self._on_sigterm, signal.SIGCHLD: self._children.reap}
        )
        self._loop.watch(connection.fileno(), self._read)
        self._node: Node | None = None
        self._reporter = Reporter(connection)

    def run(self) -> None:
        self._loop.run(self._exit)

    def _exit(self, reason: BaseException) -> NoReturn:
        hung_up = isinstance(reason, (EOFError, ConnectionError))
        try:
            if not hung_up:
                traceback.print_exception(reason)
            kill_descendants()
            if node := self._node:
                for shell in node.launches.values():
                    node.tmpdirs.remove(shell.setting.tmpdir)
                node.tmpdirs.close()
                node.pmi_library.remove()
        finally:
            os._exit(0 if hung_up else 1)  # Threads may be stuck for good.

    def _on_sigterm(self) -> None:
        """A batch system sends this to every process. We stay, so that tasks have time to save."""
        for shell in self._node.launches.values() if self._node else ():
            shell.note_sigterm()

    def _end_turn(self) -> float | None:
        if not (node := self._node):
            return None
        now = time.monotonic()
        longest = node.rush.catch_up(now)
        search = node.tripwires.catch_up(now)
        # A wait for reports is short, and work that was put off has that much slack.
        return (node.reports and self._reporter.send_due(node, now)) or longest or search

    def _read(self) -> None:
        if not (size := self._connection.recv_into(self._buffer)):
            raise EOFError
        for body in self._reader.feed(bytes(self._buffer[:size])):
            if self._node is None:
                self._node = Node(loads(body), self._children, self._loop)
                continue
            for name, serial, *details in loads(body):
                _obey(self._node, name, serial, details)


def _obey(node: Node, name: str, serial: int, details: list[Any]) -> None:
    if name == "start":
        try:
            node.launches[serial] = Shell(node, serial, Launch.from_wire(details[0]))
        except Exception as error:
            node.reports += [
                ("started", serial, []),
                ("exception", serial, fault_note(error), 1),
                ("finished", serial, 1, 0.0, 0),
            ]
    elif name == "environment":
        node.keep_environment(serial, details[0])
    elif name == "read":
        node.loop.blocking(partial(_read_hostfile, node, serial, *details))
    elif shell := node.launches.get(serial):
        shell.loop.call(_pass_on, shell, name, details)


def _pass_on(shell: Shell, name: str, details: list[Any]) -> None:
    orders: dict[str, Callable[..., None]] = {
        "signal": shell.signal,
        "terminate": shell.terminate,
        "input": shell.streams.input.send,
        "credit": shell.streams.output.credit,
        "mute": shell.streams.output.mute,
        "resize": shell.streams.output.resize,
        "ping": shell.ping,
        "inspect": shell.inspect,
        "abandon": shell.abandon,
        "write": shell.write,
        "others-done": shell.others_done,
        "barrier": shell.streams.pmi.leave_barrier,
    }
    orders[name](*details)


def _read_hostfile(node: Node, serial: int, path: str) -> None:
    report: tuple[Any, ...]
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            if len(text := file.read(_MAX_HOSTFILE + 1)) > _MAX_HOSTFILE:
                raise OSError(errno.EFBIG, f"it is over the limit of {_MAX_HOSTFILE >> 20} MiB")
        report = ("read", serial, text)
    except Exception as error:
        cause = error.strerror if isinstance(error, OSError) else describe(error)
        report = ("exception", serial, f"cannot read the hostfile {path!r}: {cause}", 1)
    node.loop.post(lambda: node.reports.append(report))


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    gc.freeze()
    # Or else the pages of each piece of output go back to Linux, and are faulted in again.
    for parameter in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
        ctypes.CDLL(None).mallopt(parameter, 4 << 20)
    Launcher(socket.socket(fileno=descriptor)).run()
