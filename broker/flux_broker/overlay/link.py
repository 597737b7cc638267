"""The connection between a broker and its parent. Each new one has a random number, its *life*.

The transport keeps order but may lose packets, as ZeroMQ does when it reconnects. So a link
numbers its packets, and keeps them until they are acknowledged. A receiver that sees a gap asks
for all that is held; a PULSE carries the latest number, so a loss at the tail shows too. Nothing
is delivered twice or out of order.

Only ``WINDOW`` bytes are sent ahead of the acknowledgements, which bounds the transport's queues.
The rest waits here. So a receiver makes its peer wait by acknowledging no more, while it still
handles what arrives. That holds up all who share the link, so it is for when the writers' own
windows add up to too much. Messages never turn back in a tree, so such waits form no circle.

Whatever sends to a parent can be made to wait. Rank 0's modules cannot, so a child that is
``MAX_BACKLOG`` behind is failed. One greedy caller must not cause that, so well before that point a
link refuses large requests and responses, and only the calls that they belong to end, with ENOBUFS.

A packet is a header and any number of message frames: usually all that one turn had for the peer.
"""

import asyncio
import errno
import io
import struct
from collections import deque
from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import cbor2

from flux_broker.router import CONGESTED, Port
from flux_common.module import Stage, Turn
from flux_common.protocol.sequence import Sequence
from flux_common.protocol.wire import MAX_BACKLOG, RESPONSE, FrameReader, Message, error_response

_HEADER = struct.Struct("!BIQQQ")
WINDOW = 512 << 10
_PACKET_BYTES = WINDOW // 4
CROWDED = MAX_BACKLOG * 3 // 4
#: The backlog of a port at which the links that feed it wait too.
_SWAMPED = 2 * CONGESTED
_LARGE_FRAME = 4096


class PacketKind(IntEnum):
    DATA = 0
    #: A sign of life, with no messages.
    PULSE = 1
    RESEND = 2
    #: The parent has given this life of the link up, and the child is to exit.
    RESET = 3
    #: The parent has given it up or never knew it, but the child may try the next ancestor.
    MOVE_ON = 4
    #: A pulse that asks for an ECHO, to learn whether a closed connection has come back.
    PROBE = 5
    ECHO = 6
    #: Belongs to no link. It holds an application for ranks, or the leader's answer to one.
    APPLICATION = 7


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


def body_of(packet: bytes) -> bytes:
    return packet[_HEADER.size :]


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
    remote = True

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
        #: Runs while the connection is closed, and gives the link up unless the peer is heard.
        self.reconnection_timer: asyncio.TimerHandle | None = None
        #: The backlog past which large messages are refused.
        self.crowded_at = CROWDED
        #: The latest event that every broker behind this link is known to have.
        self.events_taken = 0
        self._turn = turn
        self._rank = rank
        self._transmit = transmit
        self._on_overflow = on_overflow
        self._sequence: Sequence[bytes] = Sequence()
        self._frames: deque[bytes] = deque()
        self._unsent_bytes = 0
        self._bytes_this_turn = 0
        self._awaited: set[Port] = set()
        self._ack = 0
        self._asked_after = -1

    def deliver(self, message: Message) -> None:
        frame = message.encode()
        if (
            len(frame) > _LARGE_FRAME
            and message.tag
            and not message.errnum
            and len(frame) + self._unsent_bytes + self._sequence.held_bytes > self.crowded_at
        ):
            raise OSError(
                errno.ENOBUFS,
                f"over {self.crowded_at >> 20} MiB is waiting to go from rank {self._rank} to "
                f"rank {self.peer}; ask for less at a time",
            )
        self.send_frame(frame)

    def send_frame(self, frame: bytes) -> None:
        self._frames.append(frame)
        self._unsent_bytes += len(frame)
        self._bytes_this_turn += len(frame)
        self._turn.later(Stage.OUTPUT, self.flush)

    def wait_for(self, congested: Port) -> None:
        if congested.backlog > _SWAMPED and congested not in self._awaited:
            self._awaited.add(congested)
            congested.hold(partial(self._resume, congested))

    def _resume(self, relieved: Port) -> None:
        self._awaited.remove(relieved)
        self._turn.later(Stage.OUTPUT, self.flush)

    def flush(self, window: float = WINDOW) -> None:
        if self.closed:
            return
        sequence = self._sequence
        while self._frames and sequence.held_bytes < window:
            body = self._next_body()
            self._send(PacketKind.DATA, sequence.number(body, len(body)), body)
        if sequence.ack_due and not self._awaited:
            self.pulse()
        added, self._bytes_this_turn = self._bytes_this_turn, 0
        self.note_backlog(sequence.held_bytes + self._unsent_bytes)
        if added and self.backlog - added > MAX_BACKLOG:
            self._on_overflow(self)

    def _next_body(self) -> bytes:
        frames, size = [], 0
        while self._frames and size < _PACKET_BYTES:
            frames.append(self._frames.popleft())
            size += len(frames[-1])
        self._unsent_bytes -= size
        return b"".join(frames)

    def pulse(self, kind: PacketKind = PacketKind.PULSE) -> None:
        self._asked_after = -1
        self._send(kind, self._sequence.sent)

    def receive(self, header: Header, packet: bytes) -> list[Message]:
        sequence = self._sequence
        self.silent_ticks = 0
        sequence.release(header.ack)
        if self._frames or self.congested:
            self._turn.later(Stage.OUTPUT, self.flush)
        if header.kind == PacketKind.DATA and sequence.accept(header.number, len(packet)):
            if sequence.ack_due:
                self._turn.later(Stage.OUTPUT, self.flush)
            return [_decode(body) for body in FrameReader().feed(packet[_HEADER.size :])]
        if header.kind == PacketKind.PROBE:
            self.pulse(PacketKind.ECHO)
        if header.kind == PacketKind.RESEND:
            for number, body in sequence.held():
                self._send(PacketKind.DATA, number, body)
        elif header.number > sequence.received != self._asked_after:
            self._asked_after = sequence.received
            self._send(PacketKind.RESEND, sequence.sent)
        return []

    def _send(self, kind: PacketKind, number: int, body: bytes = b"") -> None:
        if not self._awaited:
            self._ack = self._sequence.acknowledge()
        self._transmit(self, _HEADER.pack(kind, self._rank, self.life, number, self._ack) + body)
