"""A worker's connection to its executor. Any thread may send, and one thread receives."""

import errno
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from flux.core._dialing import open_socket
from flux.core._session import Receiver, Session
from flux.functions._packing import Blob, pieces
from flux_common.protocol import functions as protocol
from flux_common.protocol import wire

_READ_SIZE = 120 << 10
# A link between brokers never refuses a message as small as this.
_ALWAYS_DELIVERED = 2 << 10


class Link:
    """``on_end`` gets None if the executor let us go, or else the error. It must not return."""

    def __init__(self, service: str, rank: int, on_end: Callable[[OSError | None], None]) -> None:
        self._service = service
        self._rank = rank
        self._on_end = on_end
        self._socket = open_socket(None)
        self._writing = threading.Lock()
        self._session = Session(self._write, lambda _message, _size: None)

    def open(self, hello: protocol.Hello, on_order: Callable[[protocol.Order], None]) -> None:
        self._number = hello.worker

        def receive(message: wire.Message) -> None:
            if message.errnum:
                self._on_end(None if message.errnum == errno.ENODATA else message.error())
            else:
                on_order(protocol.ORDERS.unpack(message.payload))

        self._session.request(f"{self._service}.work", hello, self._rank, wire.STREAMING, receive)
        threading.Thread(target=self._read, name="flux-orders", daemon=True).start()

    def report(self, report: protocol.Report) -> None:
        payload = self._number, protocol.REPORTS.pack(report)
        frame = wire.Message(wire.REQUEST, f"{self._service}.report", payload, 0, self._rank)
        if len(encoded := frame.encode()) <= _ALWAYS_DELIVERED:
            self._write(encoded)
        else:
            self._request("report", payload, self._check)

    def upload(self, blob: Blob) -> None:
        def requests() -> Iterator[Any]:
            for part, offset in pieces([*map(len, blob.parts)]):
                view = blob.parts[part]
                data = bytes(view[offset : offset + protocol.PIECE_BYTES])
                piece = protocol.Piece(blob.key, part, len(view), offset, data)
                yield self._number, protocol.REPORTS.pack(piece)

        for answer in self._pipeline("report", requests()):
            self._check(answer)

    def fetch(self, key: bytes, sizes: list[int]) -> Iterator[tuple[int, int, bytes]]:
        answers = self._pipeline("fetch", (protocol.Fetch(key, *at) for at in pieces(sizes)))
        for (part, offset), answer in zip(pieces(sizes), answers, strict=True):
            if answer.errnum == errno.ENOENT:
                raise answer.error()
            self._check(answer)
            yield part, offset, answer.payload

    def _pipeline(self, method: str, payloads: Iterator[Any]) -> Iterator[wire.Message]:
        under_way: deque[queue.SimpleQueue[wire.Message]] = deque()
        for payload in payloads:
            under_way.append(queue.SimpleQueue())
            self._request(method, payload, under_way[-1].put)
            if len(under_way) == protocol.PIECES_UNDER_WAY:
                yield under_way.popleft().get()
        while under_way:
            yield under_way.popleft().get()

    def _request(self, method: str, payload: Any, receiver: Receiver) -> None:
        self._session.request(f"{self._service}.{method}", payload, self._rank, 0, receiver)

    def _check(self, answer: wire.Message) -> None:
        if answer.errnum:
            self._on_end(answer.error())

    def _write(self, frame: bytes) -> None:
        try:
            with self._writing:
                self._socket.sendall(frame)
        except OSError as error:
            self._on_end(error)

    def _read(self) -> None:
        try:
            while not self._session.error:
                self._session.feed(self._socket.recv(_READ_SIZE))
        except Exception as error:  # Without this thread, the worker would wait for ever.
            self._on_end(OSError(errno.EIO, f"{type(error).__name__}: {error}"))


def broker_folder() -> tuple[str, str]:
    """The folder of our broker's socket, which is private to its node, and the socket's name."""
    return os.path.split(os.environ["FLUX_URI"].removeprefix("local://"))
