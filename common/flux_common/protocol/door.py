"""How a client's bytes cross the *door*, the TCP endpoint of a leader for clients on other hosts.

The client and the leader each have an ordinary stream socket, as they would on one host. A
``Bridge`` holds the other end of each, and the two bridges exchange packets over ZeroMQ. A packet
begins with a letter that tells its kind. The client's side sends ``OPEN`` first.

A bridge may send ``WINDOW`` bytes, and more as it gets credit. The other bridge credits what its
socket has taken. So whoever stops reading makes the writer wait, just as a Unix socket would.
"""

import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress

OPEN = b"O"
DATA = b"D"
#: A number of bytes follows. With no number, the packet only tests that the connection is there.
CREDIT = b"C"
#: The sender's socket has closed, and all its bytes have been sent.
END = b"E"

WINDOW = 1 << 20
#: Each side gives the other up when its host has not answered for this long.
SILENCE_SECONDS = 20
PROBE_SECONDS = 2

_CHUNK = 120 << 10


class Bridge:
    """Its owner calls ``read`` and ``write`` when they are wanted and the socket is ready."""

    def __init__(self, connection: socket.socket, send: Callable[[bytes], object]) -> None:
        self.socket = connection
        self.sent_end = False
        self.received_end = False
        self._send = send
        self._credit = WINDOW
        self._unwritten: deque[memoryview] = deque()
        self._uncredited = 0
        connection.setblocking(False)

    @property
    def wants_read(self) -> bool:
        return self._credit > 0 and not self.sent_end

    @property
    def wants_write(self) -> bool:
        return bool(self._unwritten)

    def receive(self, packet: bytes) -> None:
        kind = packet[:1]
        if kind == DATA:
            self._unwritten.append(memoryview(packet)[1:])
        elif kind == CREDIT:
            self._credit += int.from_bytes(packet[1:], "big")
        elif kind == END:
            self.received_end = True
        self.write()

    def read(self) -> bool:
        """Send a piece of what the socket holds. Returns whether there may be more."""
        if not self.wants_read:
            return False
        try:
            data = self.socket.recv(min(self._credit, _CHUNK))
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        self._credit -= len(data)
        self.sent_end = not data
        self._send(DATA + data if data else END)
        return bool(data)

    def write(self) -> None:
        while self._unwritten:
            piece = self._unwritten.popleft()
            try:
                taken = self.socket.send(piece, socket.MSG_NOSIGNAL)
            except BlockingIOError:
                taken = 0
            except OSError:
                taken = len(piece)  # The reader has gone, but what it sent is still to be read.
            self._uncredited += taken
            if taken < len(piece):
                self._unwritten.appendleft(piece[taken:])
                break
        if self._uncredited >= WINDOW // 8:
            self._send(CREDIT + self._uncredited.to_bytes(4, "big"))
            self._uncredited = 0
        if self.received_end and not self._unwritten:
            with suppress(OSError):
                self.socket.shutdown(socket.SHUT_WR)
