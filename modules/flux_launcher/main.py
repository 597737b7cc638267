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
from functools import partial
from typing import NoReturn

from flux_common.errors import describe
from flux_common.host.leftovers import kill_descendants
from flux_common.protocol.launcher import (
    ORDERS,
    Abandon,
    Credit,
    Failed,
    Finished,
    HostfileRead,
    Inspect,
    KeepEnvironment,
    Launch,
    LaunchOrder,
    LeaveBarrier,
    Mute,
    Order,
    OthersDone,
    Ping,
    ReadHostfile,
    Report,
    Resize,
    SendInput,
    Signal,
    Start,
    Started,
    Terminate,
    Write,
)
from flux_common.protocol.messages import unreachable
from flux_common.protocol.wire import FrameReader, loads
from flux_launcher.launch.local_launch import Shell
from flux_launcher.reporter import Reporter, fault_note
from flux_launcher.state import Node
from flux_launcher.system.loop import Loop
from flux_launcher.system.processes import Children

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
            for order in map(ORDERS.unpack, loads(body)):
                _obey(self._node, order)


def _obey(node: Node, order: Order) -> None:
    if isinstance(order, Start):
        try:
            node.launches[order.serial] = Shell(node, order.serial, Launch.of(order))
        except Exception as error:
            serial = order.serial
            node.reports += [Started(serial, []), Failed(serial, fault_note(error), 1)]
            node.reports.append(Finished(serial, 1))
    elif isinstance(order, KeepEnvironment):
        node.keep_environment(order.slot, order.text)
    elif isinstance(order, ReadHostfile):
        node.loop.blocking(partial(_read_hostfile, node, order.serial, order.path))
    elif shell := node.launches.get(order.serial):
        shell.loop.call(_pass_on, shell, order)


def _pass_on(shell: Shell, order: LaunchOrder) -> None:
    match order:
        case Credit():
            shell.streams.output.credit(order.size)
        case SendInput():
            shell.streams.input.send(order.data, order.end, order.task_ranks)
        case Write():
            shell.write(order.source_rank, order.stream, order.data)
        case Signal():
            shell.signal(order.number)
        case Terminate():
            shell.terminate(order.number)
        case Abandon():
            shell.abandon()
        case Mute():
            shell.streams.output.mute(order.stream)
        case Resize():
            shell.streams.output.resize(order.rows, order.columns)
        case OthersDone():
            shell.others_done()
        case LeaveBarrier():
            shell.streams.pmi.leave_barrier(order.values)
        case Ping():
            shell.ping()
        case Inspect():
            shell.inspect()
        case _:
            unreachable(order)


def _read_hostfile(node: Node, serial: int, path: str) -> None:
    report: Report
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            if len(text := file.read(_MAX_HOSTFILE + 1)) > _MAX_HOSTFILE:
                raise OSError(errno.EFBIG, f"it is over the limit of {_MAX_HOSTFILE >> 20} MiB")
        report = HostfileRead(serial, text)
    except Exception as error:
        cause = error.strerror if isinstance(error, OSError) else describe(error)
        report = Failed(serial, f"cannot read the hostfile {path!r}: {cause}", 1)
    node.loop.post(lambda: node.reports.append(report))


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    gc.freeze()
    # Or else the pages of each piece of output go back to Linux, and are faulted in again.
    for parameter in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
        ctypes.CDLL(None).mallopt(parameter, 4 << 20)
    Launcher(socket.socket(fileno=descriptor)).run()
