"""A client's side of the protocol, with no I/O, so that any kind of connection can use it."""

import errno
import itertools
from collections.abc import Callable
from typing import Any

from flux_common.protocol import wire

Receiver = Callable[[wire.Message], None]
#: A listener also gets an estimate of the memory that the message takes.
Listener = Callable[[wire.Message, int], None]

# The bytes that a message takes in memory besides its encoded size.
_MESSAGE_COST = 512


def too_much_unread(what: str) -> OSError:
    return OSError(errno.ENOBUFS, f"over {wire.MAX_BACKLOG >> 20} MiB of {what} were left unread")


class Session:
    """Matches responses to requests. A pending request is one entry here, and nothing more.

    ``write`` takes each outgoing frame. ``on_message`` gets what is not a response.
    """

    def __init__(self, write: Callable[[bytes], None], on_message: Listener) -> None:
        #: Why the connection has ended, once it has.
        self.error: OSError | None = None
        self._write = write
        self.on_message = on_message
        self.on_failure: Callable[[OSError], None] | None = None
        self._reader = wire.FrameReader()
        self._pending: dict[int, tuple[Receiver, bool]] = {}
        self._tags = itertools.count(1)

    def check(self) -> None:
        if self.error:
            raise OSError(self.error.errno, self.error.strerror)

    def send(self, message: wire.Message) -> None:
        self.check()
        self._write(message.encode())

    def request(self, topic: str, payload: Any, rank: int, flags: int, receiver: Receiver) -> int:
        """Returns the request's tag. ``receiver`` always gets a last response, or an error."""
        self.check()
        tag = next(self._tags)
        frame = wire.Message(wire.REQUEST, topic, payload, tag, rank, flags).encode()
        self._pending[tag] = (receiver, bool(flags & wire.STREAMING))
        self._write(frame)
        return tag

    def grant(self, tag: int, credit: int) -> None:
        if tag in self._pending:
            self._write(wire.Message(wire.CONTROL, "credit", credit, tag).encode())

    def cancel(self, tag: int) -> None:
        """Ask the server to give a request up. It still sends a last response."""
        if tag in self._pending:
            self._write(wire.Message(wire.CONTROL, "cancel", None, tag).encode())

    def feed(self, data: bytes) -> None:
        """Take bytes from the broker. No bytes mean that it has gone."""
        try:
            if not data:
                raise OSError(errno.ECONNRESET, "the connection to the Flux broker was lost")
            messages = [(wire.Message.decode(body), len(body)) for body in self._reader.feed(data)]
        except OSError as error:
            self.fail(error)
            return
        for message, size in messages:
            if self.error:
                break
            if message.kind == wire.CONTROL and message.topic == "bye":
                self.fail(message.error())
            elif message.kind != wire.RESPONSE:
                self.on_message(message, size + _MESSAGE_COST)
            elif pending := self._pending.get(message.tag):
                receiver, streaming = pending
                if message.errnum or not streaming:
                    del self._pending[message.tag]
                receiver(message)

    def fail(self, error: OSError) -> None:
        if self.error:
            return
        self.error = error
        if self.on_failure:
            self.on_failure(error)
        pending, self._pending = self._pending, {}
        for tag, (receiver, _) in pending.items():
            receiver(wire.error_response(tag, error.errno or errno.EIO, str(error.strerror)))
