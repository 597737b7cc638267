"""A blocking connection to a broker's socket."""

import errno
import select
import socket

from flux._session import Receiver, Session
from flux._uri import open_socket

_READ_SIZE = 1 << 18


class Connection:
    def __init__(self, url: str | bytes | None, on_message: Receiver) -> None:
        self.session = Session(self._write, on_message)
        self._unsent = memoryview(b"")
        self._socket = open_socket(url)

    def fileno(self) -> int:
        return self._socket.fileno()

    def read(self, timeout: float | None = None) -> None:
        """Wait for something to arrive, and hand it on."""
        self.session.check()
        self._flush()
        if timeout is None or self._poll(select.POLLIN, timeout):
            self._receive()

    def close(self) -> None:
        self.session.fail(OSError(errno.ENOTCONN, "the Flux handle is closed"))
        self._socket.close()

    def _receive(self) -> None:
        try:
            data = self._socket.recv(_READ_SIZE)
        except ConnectionError:
            data = b""
        self.session.feed(data)

    def _write(self, frame: bytes) -> None:
        # What is unsent is left from an interrupted write, and must go first.
        self._unsent = memoryview(bytes(self._unsent) + frame if self._unsent else frame)
        self._flush()

    def _flush(self) -> None:
        while self._unsent and not self.session.error:
            try:
                sent = self._socket.send(self._unsent, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
                self._unsent = self._unsent[sent:]
            except BlockingIOError:
                # Read meanwhile, or the answers to a long burst would pile up in the broker.
                if self._poll(select.POLLIN | select.POLLOUT, None) & select.POLLIN:
                    self._receive()
            except ConnectionError:
                self._receive()  # The broker may have said why, before it hung up.

    def _poll(self, events: int, timeout: float | None) -> int:
        poller = select.poll()
        poller.register(self._socket, events)
        ready = poller.poll(None if timeout is None else min(max(timeout, 0), 86400) * 1000)
        return ready[0][1] if ready else 0
