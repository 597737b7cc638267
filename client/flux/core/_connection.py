"""A connection to a broker's socket.

All waiting is done in ``poll``, where Ctrl-C does no harm. Moving bytes between the socket and the
session never blocks, and is shielded from Ctrl-C and from other threads, so a handle that was
interrupted has lost nothing and can still be used.
"""

import errno
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from flux.core import _interrupts
from flux.core._dialing import open_socket
from flux.core._session import Listener, Session

# With a larger buffer, the allocator would map and unmap memory for every read.
_READ_SIZE = 120 << 10
# We also read now and then while we write, or responses would pile up in the broker.
_WRITES_PER_READ = 256
# Threads should not share a handle. If they do, one may read the response that another waits for,
# so no wait is longer than this.
_POLL_SECONDS = 1.0


class Connection:
    def __init__(self, url: str | bytes | None, on_message: Listener) -> None:
        self.session = Session(self._write, on_message)
        #: Set by an event loop that calls ``exchange`` itself. Writing then never waits.
        self.on_full: Callable[[], None] | None = None
        self.unsent: deque[memoryview] = deque()
        #: True while many requests are unhandled. We then read only to get an awaited response.
        self.busy = False
        self._socket = open_socket(url)
        self._writes = 0
        self._exchanging = False
        self._lock = threading.RLock()

    def fileno(self) -> int:
        return self._socket.fileno()

    def wait(self, until: Callable[[], object], seconds: float = -1) -> bool:
        """Receive messages until the condition holds. Returns False if the time runs out first."""
        deadline = time.monotonic() + (seconds if seconds >= 0 else float("inf"))
        while not until():
            self.session.check()
            if self._poll(min(deadline - time.monotonic(), _POLL_SECONDS)):
                self.exchange()
            if time.monotonic() >= deadline:
                return bool(until())
        return True

    def exchange(self, read: bool = True) -> None:
        """Read what has come, and write what fits."""
        with self._lock:
            if self._exchanging:
                return  # A receiver has called us. The outer call sends what it wrote.
            guarded = _interrupts.guard()
            try:
                self._exchange(read)
            finally:
                if guarded:
                    _interrupts.unguard()
        _interrupts.check()

    def events(self) -> int:
        """What to poll for."""
        return select.POLLIN | select.POLLOUT if self.unsent else select.POLLIN

    def close(self) -> None:
        self.session.fail(OSError(errno.ENOTCONN, "the Flux handle is closed"))
        self._socket.close()

    @_interrupts.atomic
    def _exchange(self, read: bool) -> None:
        self._exchanging = True
        try:
            if read:
                self._receive()
            if self.unsent:
                self._send()
        finally:
            self._exchanging = False

    def _receive(self) -> bool:
        if self.session.error:
            return False
        try:
            data = self._socket.recv(_READ_SIZE, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        self.session.feed(data)
        if self.session.error:
            with suppress(OSError):  # This lets the broker drop what it holds for us.
                self._socket.shutdown(socket.SHUT_RDWR)
        return True

    def _send(self) -> None:
        unsent = self.unsent
        try:
            while unsent and not self.session.error:
                sent = self._socket.send(unsent[0], socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
                if sent == len(unsent[0]):
                    unsent.popleft()
                else:
                    unsent[0] = unsent[0][sent:]
        except BlockingIOError:
            if self.on_full:
                self.on_full()
            return
        except OSError:
            while self._receive():  # The broker may have said why, before it hung up.
                pass
            self.session.feed(b"")
        if self.session.error:
            unsent.clear()

    def _write(self, frame: bytes) -> None:
        self.unsent.append(memoryview(frame))
        self._writes += 1
        self.exchange(read=not (self._writes % _WRITES_PER_READ or self.busy))
        while self.unsent and not (self.on_full or self._exchanging):
            self._poll(_POLL_SECONDS)
            self.exchange()

    def _poll(self, seconds: float) -> bool:
        poller = select.poll()
        poller.register(self._socket, self.events())
        return bool(_interrupts.poll(poller, seconds))
