"""The client side of the PMI-1 wire protocol.

Slurm reads once for each request, so every request is one whole line in one write.
"""

import errno
import socket
from contextlib import suppress

from flux_common.host.pmi_wire import MAX_PMI_LINE, format_line, parse_line


class PmiClient:
    method = "simple"

    def __init__(self, connection: socket.socket, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self._socket = connection
        self._lines = connection.makefile("rb")
        self._name = ""
        connection.setblocking(True)
        connection.set_inheritable(False)

    @classmethod
    def at_port(cls, address: str, pmi_id: str) -> "PmiClient":
        """MPICH's mpiexec may listen at an ``address``, and tell us our rank and size there."""
        host, _, port = address.rpartition(":")
        client = cls(socket.create_connection((host, int(port)), timeout=30), 0, 0)
        told = client._ask("initack", pmiid=pmi_id)
        while "debug" not in told:
            told |= client._reply("initack")
        client.rank, client.size = int(told["rank"]), int(told["size"])
        return client

    def begin(self) -> None:
        self._ask("init", pmi_version=1, pmi_subversion=1)
        self._name = self._ask("get_my_kvsname").get("kvsname", "")

    def put(self, key: str, value: str) -> None:
        self._ask("put", kvsname=self._name, key=f"{key}.{self.rank}", value=value)

    def barrier(self) -> None:
        self._ask("barrier_in")

    def get(self, rank: int, key: str) -> str:
        return self._ask("get", kvsname=self._name, key=f"{key}.{rank}").get("value", "")

    def finalize(self) -> None:
        self._ask("finalize")
        self.close()

    def close(self) -> None:
        self._lines.close()
        self._socket.close()

    def _ask(self, command: str, **fields: object) -> dict[str, str]:
        with suppress(ConnectionError):  # Reading the reply will report it.
            self._socket.sendall(format_line(command, **fields))
        return self._reply(command)

    def _reply(self, command: str) -> dict[str, str]:
        try:
            line = self._lines.readline(MAX_PMI_LINE + 1)
        except ConnectionError:
            line = b""
        if len(line) > MAX_PMI_LINE:
            raise OSError(
                errno.EPROTO, f"PMI {command} failed: the reply is over {MAX_PMI_LINE} bytes"
            )
        if not line.endswith(b"\n") or not (reply := parse_line(line)):
            raise OSError(errno.ECONNRESET, f"PMI {command} failed: the launcher hung up")
        if reply.get("rc", "0") != "0":
            cause = ": another broker has exited" if command == "barrier_in" else ""
            raise OSError(errno.EPROTO, f"PMI {command} failed with rc={reply['rc']}{cause}")
        return reply
