"""The client side of the PMI-1 wire protocol.

Slurm reads once for each request, so every request is one whole line in one write.
"""

import errno
import socket

from flux._pmi import format_line, parse_line


class PmiClient:
    def __init__(self, descriptor: int, rank: int, size: int, timeout: float) -> None:
        self.rank = rank
        self.size = size
        self._socket = socket.socket(fileno=descriptor)
        self._socket.settimeout(timeout)
        self._lines = self._socket.makefile("rb")
        self._ask("init", pmi_version=1, pmi_subversion=1)
        self._name = self._ask("get_my_kvsname").get("kvsname", "")

    def put(self, key: str, value: str) -> None:
        self._ask("put", kvsname=self._name, key=key, value=value)

    def barrier(self) -> None:
        self._ask("barrier_in")

    def get(self, key: str) -> str:
        return self._ask("get", kvsname=self._name, key=key).get("value", "")

    def finalize(self) -> None:
        self._ask("finalize")
        self._lines.close()
        self._socket.close()

    def _ask(self, command: str, **fields: object) -> dict[str, str]:
        try:
            self._socket.sendall(format_line(command, **fields))
            reply = parse_line(self._lines.readline())
        except OSError as error:
            raise OSError(errno.EPROTO, f"PMI {command} failed: {error}") from None
        if not reply:
            raise OSError(errno.ECONNRESET, f"PMI {command} failed: the launcher hung up")
        if reply.get("rc", "0") != "0":
            raise OSError(errno.EPROTO, f"PMI {command} failed with rc={reply['rc']}")
        return reply
