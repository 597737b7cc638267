"""One life of the connection between a broker and its parent.

The transport keeps order but may lose packets, as ZeroMQ does when it reconnects. So a link
numbers its packets, and keeps them until they are acknowledged. A receiver that sees a gap asks
for all that is held; a PULSE carries the latest number, so a loss at the tail shows too. Nothing
is delivered twice or out of order. A link whose peer is ``MAX_BACKLOG`` behind is failed.

One greedy caller must not get a broker failed, so well before that point a link refuses large
requests and responses, and only the calls that they belong to end, with ENOBUFS.

A packet is a header and any number of message frames: all that one turn had for the peer.
"""

import asyncio
import errno
import io
import struct
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import cbor2

from flux._module import Stage, Turn
from flux._sequence import Sequence
from flux._wire import MAX_BACKLOG, RESPONSE, FrameReader, Message, error_response
from flux_broker.router import Port

_HEADER = struct.Struct("!BIQQQ")
_CROWDED = MAX_BACKLOG * 3 // 4
_LARGE_FRAME = 4096


class Kind(IntEnum):
    DATA = 0
    PULSE = 1
    RESEND = 2
    #: The parent has given this life of the link up, and the child is to exit.
    RESET = 3
    #: The parent has given it up or never knew it, but the child may try the next ancestor.
    MOVE_ON = 4
    #: A pulse that asks for an ECHO, to learn whether a closed connection has come back.
    PROBE = 5
    ECHO = 6


class Header(NamedTuple):
    kind: int
    sender: int
    life: int
    number: int = 0
    ack: int = 0

    def pack(self) -> bytes:
        return _HEADER.pack(*self)

    @classmethod
    def of(cls, packet: bytes) -> "Header | None":
        return cls._make(_HEADER.unpack_from(packet)) if len(packet) >= _HEADER.size else None


def _decode(body: bytes) -> Message:
    """A payload that is nested too deeply to be read must not take its whole packet with it."""
    try:
        return Message.decode(body)
    except OSError as error:
        fields = cbor2.CBORDecoder(io.BytesIO(body[1:]), str_errors="surrogateescape")
        kind, topic, tag, rank, flags = (fields.decode() for _ in range(5))
        if kind == RESPONSE:
            return error_response(tag, errno.EPROTO, str(error.strerror))
        return Message(kind, topic, None, tag, rank, flags)


class Link(Port):
    def __init__(
        self,
        turn: Turn,
        rank: int,
        peer: int,
        life: int,
        transmit: Callable[["Link", bytes], None],
        on_overflow: Callable[["Link"], None],
    ) -> None:
        super().__init__()
        self.peer = peer
        self.life = life
        #: The transport's name for a child's connection, which changes when it reconnects.
        self.address = b""
        self.welcomed = False
        self.closed = False
        #: Counted in our own ticks, not in seconds, so that our stalls are not held against it.
        self.silent_ticks = 0
        #: From the closing of the connection to a sign of life, the timer that will judge it.
        self.suspicion: asyncio.TimerHandle | None = None
        self._turn = turn
        self._rank = rank
        self._transmit = transmit
        self._on_overflow = on_overflow
        self._sequence: Sequence[bytes] = Sequence()
        self._frames: list[bytes] = []
        self._unsent_bytes = 0
        self._asked_after = -1

    def deliver(self, message: Message) -> None:
        frame = message.encode()
        if (
            len(frame) > _LARGE_FRAME
            and message.tag
            and not message.errnum
            and len(frame) + self._unsent_bytes + self._sequence.held_bytes > _CROWDED
        ):
            raise OSError(
                errno.ENOBUFS,
                f"over {_CROWDED >> 20} MiB is waiting to go from rank {self._rank} to rank "
                f"{self.peer}; ask for less at a time",
            )
        self.send_frame(frame)

    def send_frame(self, frame: bytes) -> None:
        self._frames.append(frame)
        self._unsent_bytes += len(frame)
        self._turn.later(Stage.OUTPUT, self.flush)

    def flush(self) -> None:
        if self.closed:
            return
        if self._frames:
            body = b"".join(self._frames)
            self._frames.clear()
            self._unsent_bytes = 0
            self._send(Kind.DATA, self._sequence.number(body, len(body)), body)
            self.note_backlog(self._sequence.held_bytes)
            if self._sequence.held_bytes - len(body) > MAX_BACKLOG:
                self._on_overflow(self)
        elif self._sequence.ack_due:
            self.pulse()

    def pulse(self, kind: Kind = Kind.PULSE) -> None:
        self._asked_after = -1
        self._send(kind, self._sequence.sent)

    def receive(self, header: Header, packet: bytes) -> list[Message]:
        sequence = self._sequence
        self.silent_ticks = 0
        sequence.release(header.ack)
        if self.congested:
            self.note_backlog(sequence.held_bytes)
        if header.kind == Kind.DATA and sequence.accept(header.number, len(packet)):
            if sequence.ack_due:
                self._turn.later(Stage.OUTPUT, self.flush)
            return [_decode(body) for body in FrameReader().feed(packet[_HEADER.size :])]
        if header.kind == Kind.PROBE:
            self.pulse(Kind.ECHO)
        if header.kind == Kind.RESEND:
            for number, body in sequence.held():
                self._send(Kind.DATA, number, body)
        elif header.number > sequence.received != self._asked_after:
            self._asked_after = sequence.received
            self._send(Kind.RESEND, sequence.sent)
        return []

    def _send(self, kind: Kind, number: int, body: bytes = b"") -> None:
        ack = self._sequence.acknowledge()
        self._transmit(self, _HEADER.pack(kind, self._rank, self.life, number, ack) + body)
