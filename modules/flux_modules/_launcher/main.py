"""The launcher's process. The first frame holds the broker's attributes; the rest hold orders.

It lives as long as its socket. When that closes, for whatever reason, it kills all that it started.
"""

import gc
import os
import socket
from typing import Any

from flux._wire import FrameReader, frame, loads
from flux_modules._launcher.children import Children
from flux_modules._launcher.loop import Loop
from flux_modules._launcher.node import Node
from flux_modules._launcher.protocol import Launch
from flux_modules._launcher.shell import Shell, remove_tree

# A report holds at most one read of a pipe, which escaping can make six times as long.
_REPORTS_PER_FRAME = 32


class Launcher:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._reader = FrameReader()
        self._children = Children()
        self._loop = Loop(self._reap)
        self._loop.watch(connection.fileno(), self._read)
        self._node: Node | None = None

    def run(self) -> None:
        try:
            while True:
                self._loop.turn()
                if self._node and self._node.reports:
                    self._send_reports(self._node)
        except (EOFError, ConnectionError):
            pass
        finally:
            self._children.kill_all()
            for shell in self._node.launches.values() if self._node else ():
                remove_tree(shell.setting.tmpdir)

    def _reap(self) -> None:
        self._children.reap()

    def _send_reports(self, node: Node) -> None:
        reports, node.reports = node.reports, []
        # This may block, which is how a broker that is slow holds the tasks' output back.
        for start in range(0, len(reports), _REPORTS_PER_FRAME):
            self._connection.sendall(frame(reports[start : start + _REPORTS_PER_FRAME]))
        if not node.launches:
            node.limits.idle()

    def _read(self) -> None:
        if not (data := self._connection.recv(1 << 18)):
            raise EOFError
        for body in self._reader.feed(data):
            if self._node is None:
                self._node = Node(loads(body), self._children, self._loop)
                continue
            for name, serial, *details in loads(body):
                _obey(self._node, name, serial, details)


def _obey(node: Node, name: str, serial: int, details: list[Any]) -> None:
    if name == "start":
        node.launches[serial] = Shell(node, serial, Launch.from_wire(details[0]))
    elif name == "environment":
        node.keep_environment(serial, details[0])
    elif shell := node.launches.get(serial):
        {
            "signal": shell.signal,
            "terminate": shell.terminate,
            "input": shell.input.send,
            "credit": shell.output.credit,
            "write": shell.write,
            "others-done": shell.others_done,
            "barrier": shell.pmi.leave_barrier,
        }[name](*details)


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    gc.freeze()
    Launcher(socket.socket(fileno=descriptor)).run()
    os._exit(0)  # Threads may be stuck for good.
