"""A stream socket that carries frames without ever blocking the loop."""

import asyncio
import errno
import socket
from collections import deque
from collections.abc import Callable

from flux_common.module import Stage, Turn
from flux_common.protocol.wire import FrameReader

_READ_SIZE = 1 << 18
_FRAME_OVERHEAD = 48
# Shared by the sockets of the one loop. A plain recv would map and unmap this much each time.
_BUFFER = memoryview(bytearray(_READ_SIZE))


class FrameSocket:
    """``on_close`` runs once, with an error if the peer broke the protocol."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        turn: Turn,
        connection: socket.socket,
        on_frame: Callable[[bytes], None],
        on_close: Callable[[OSError | None], None],
        on_backlog: Callable[[int], None] = lambda _: None,
    ) -> None:
        self.backlog = 0
        self.bytes_written = 0
        self._loop = loop
        self._turn = turn
        self._socket = connection
        self._on_frame = on_frame
        self._on_close = on_close
        self._on_backlog = on_backlog
        self._reader = FrameReader()
        self._frames: deque[bytes] = deque()
        self._unhandled: deque[bytes] = deque()
        self._writing = memoryview(b"")
        self._paused = False
        self._blocked = False
        self._closing = False
        connection.setblocking(False)
        self.resume()

    @property
    def memory(self) -> int:
        """What the backlog takes, which for small frames is much more than their bytes."""
        return self.backlog + _FRAME_OVERHEAD * len(self._frames)

    def send(self, frame: bytes) -> None:
        if not self._closing:
            self._frames.append(frame)
            self.backlog += len(frame)
            if not self._blocked:
                self._turn.later(Stage.OUTPUT, self.flush)

    def pause(self) -> None:
        """Hand on no more frames, not even those that have been read."""
        if not (self._closing or self._paused):
            self._paused = True
            self._loop.remove_reader(self._socket.fileno())

    def resume(self) -> None:
        if not self._closing:
            self._paused = False
            self._loop.add_reader(self._socket.fileno(), self._read)
            if self._unhandled:
                self._loop.call_soon(self._handle_frames)

    def finish(self, last_frame: bytes) -> None:
        """Drop what has not begun to go out, and close once ``last_frame`` has."""
        self.pause()
        self._frames.clear()
        self.send(last_frame)
        self._closing = True

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            self._socket.close()
        self._closing = True
        self._frames.clear()
        self._writing = memoryview(b"")

    def _handle_frames(self) -> None:
        try:
            while self._unhandled and not self._paused:
                self._on_frame(self._unhandled.popleft())
        except OSError as error:
            self._unhandled.clear()
            self._on_close(error)

    def _read(self) -> None:
        if self._unhandled:
            self._handle_frames()
            return
        try:
            data = bytes(_BUFFER[: self._socket.recv_into(_BUFFER)])
        except BlockingIOError:
            return
        except OSError:
            data = b""
        try:
            if not data and self._reader.mid_frame:
                raise OSError(errno.EPROTO, "the connection ended in the middle of a message")
            self._unhandled.extend(self._reader.feed(data))
        except OSError as error:
            self._on_close(error)
            return
        if data:
            self._handle_frames()
        else:
            self.close()
            self._on_close(None)

    def flush(self) -> None:
        if self._socket.fileno() < 0:
            return
        try:
            while self._writing or self._frames:
                self._writing = self._writing or self._next_batch()
                sent = self._socket.send(self._writing)
                self._writing = self._writing[sent:]
                self.backlog -= sent
                self.bytes_written += sent
        except BlockingIOError:
            pass
        except OSError:
            # The peer has gone, but what it sent before it went is still to be read.
            self._frames.clear()
            self._writing = memoryview(b"")
            self.backlog = 0
        if self._blocked != bool(self._writing):
            self._blocked = not self._blocked
            if self._blocked:
                self._loop.add_writer(self._socket.fileno(), self.flush)
            else:
                self._loop.remove_writer(self._socket.fileno())
        if not self._closing:
            self._on_backlog(self.backlog)
        elif not self._blocked:
            self.close()

    def _next_batch(self) -> memoryview:
        batch, size = [], 0
        while self._frames and size < _READ_SIZE:
            batch.append(self._frames.popleft())
            size += len(batch[-1])
        return memoryview(b"".join(batch))
