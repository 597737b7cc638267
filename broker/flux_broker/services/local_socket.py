"""The Unix socket that clients connect to. Only the instance's owner gets in.

A client is made to wait by not being read. It waits when it has sent much to a congested port of
this broker, or when too much of what it sent to other ranks has no receipt yet (see ``router``). A
receipt says that requests have arrived, not that they are answered, so any number may stay open.

Its cancels, credits and responses wait with its requests. That cannot last: modules and links catch
up without any client's help, and nobody waits for long for a client that has stopped reading.
"""

import errno
import os
import resource
import socket
import struct
import syslog
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from flux_broker.router import CONGESTED, RECEIPT, Port, Router
from flux_broker.system.frame_socket import FrameSocket
from flux_common.errors import describe
from flux_common.module import Host, Stage
from flux_common.protocol import wire

_CREDENTIALS = struct.Struct("iII")
_ACCEPT_RETRY = 0.1
# The descriptors that clients must leave for the broker's own files, links and processes.
_RESERVED_DESCRIPTORS = 64
# Each message counts as this many bytes more, since small ones take memory and time too.
_MESSAGE_COST = 128
# The bytes that a client may send to congested ports before it waits. Most clients never do.
_ALLOWANCE = 64 << 10
# The bytes that may be without a receipt, for one destination and for all. The total is larger, so
# that a few slow ranks do not hold up a client that writes to many.
_DESTINATION_WINDOW = 512 << 10
_TOTAL_WINDOW = 4 << 20
_BYTES_PER_RECEIPT = _DESTINATION_WINDOW // 4
# How long writers wait for a client that reads nothing at all.
_PATIENCE_SECONDS = 10

#: The rank and the topic of a request.
_Destination = tuple[int, str]


class _RemoteWindow(Port):
    """Counts what a client has sent to other ranks, and asks for the receipts."""

    def __init__(self, router: Router, on_receipt: Callable[[], None]) -> None:
        super().__init__()
        self._router = router
        self._on_receipt = on_receipt
        self._under_way: Counter[_Destination] = Counter()
        self._total = 0
        self._latest: _Destination = (0, "")
        #: The bytes for which no receipt has been asked yet, and their sum.
        self._recent: Counter[_Destination] = Counter()
        self._recent_total = 0
        self._asked: dict[int, tuple[_Destination, int]] = {}
        self._last_tag = 0

    @property
    def full(self) -> bool:
        return self._under_way[self._latest] > _DESTINATION_WINDOW or self._total > _TOTAL_WINDOW

    def add(self, destination: _Destination, size: int) -> None:
        self._latest = destination
        self._under_way[destination] += size
        self._total += size
        self._recent[destination] += size
        self._recent_total += size
        if self._recent_total >= _BYTES_PER_RECEIPT:
            self._ask_for_receipts()

    def _ask_for_receipts(self) -> None:
        recent, self._recent, self._recent_total = self._recent, Counter(), 0
        for (rank, topic), size in recent.items():
            self._last_tag += 1
            self._asked[self._last_tag] = (rank, topic), size
            self._router.receive(
                self, wire.Message(wire.REQUEST, topic, None, self._last_tag, rank, RECEIPT)
            )

    def deliver(self, message: wire.Message) -> None:
        """An error is as good as a receipt: those requests are no longer under way."""
        destination, size = self._asked.pop(message.tag)
        self._total -= size
        self._under_way[destination] -= size
        if not self._under_way[destination]:
            del self._under_way[destination]
        self._on_receipt()


class Client(Port):
    """A connection. Its subscriptions and services are its own, so it handles those requests."""

    def __init__(self, listener: "Listener", connection: socket.socket) -> None:
        super().__init__()
        self._listener = listener
        self._router = listener.router
        self._host = host = listener.host
        self._prefixes: list[str] = []
        self._dropped = False
        self._window = _RemoteWindow(self._router, self._pause_or_resume)
        self._awaited: set[Port] = set()
        self._sent_to_congested = 0
        self._cost_of_message = 0
        self._waiting = False
        self._timing_reads = False
        #: How much this client had read when its writers last gave up waiting for it.
        self._stalled_at = -1
        self.last_active = host.loop.time()
        self._socket = FrameSocket(
            host.loop, host.turn, connection, self._on_frame, self._on_close, self.note_backlog
        )

    def deliver(self, message: wire.Message) -> None:
        if self.congested and message.kind == wire.REQUEST and message.tag and self._stalled:
            raise OSError(
                errno.ENOBUFS,
                f"the service of {message.topic} has over {CONGESTED >> 20} MiB waiting, and has "
                f"read none of it for {_PATIENCE_SECONDS} seconds",
            )
        if self._socket.memory <= wire.MAX_BACKLOG:
            self._socket.send(message.encode())
            self.note_backlog(self._socket.backlog)
        elif not self._dropped:
            sentence = f"this client fell more than {wire.MAX_BACKLOG >> 20} MiB behind its broker"
            self._send_bye(OSError(errno.ENOBUFS, sentence))
            self._host.turn.later(Stage.WORK, self._detach)

    def wants(self, topic: str) -> bool:
        return topic.startswith(tuple(self._prefixes))

    def wait_for(self, congested: Port) -> None:
        if congested is self:
            return
        self._sent_to_congested += self._cost_of_message
        if congested not in self._awaited:
            self._awaited.add(congested)
            congested.hold(partial(self._resume, congested))
        self._pause_or_resume()

    def note_remote_request(self, rank: int, topic: str) -> None:
        self._window.add((rank, topic), self._cost_of_message)
        self._pause_or_resume()

    def _resume(self, relieved: Port) -> None:
        self._awaited.remove(relieved)
        if not self._awaited:
            self._sent_to_congested = 0
        self._pause_or_resume()

    def _pause_or_resume(self) -> None:
        waiting = self._window.full or self._sent_to_congested > _ALLOWANCE
        if waiting != self._waiting:
            self._waiting = waiting
            (self._socket.pause if waiting else self._socket.resume)()

    @property
    def _stalled(self) -> bool:
        return self._stalled_at == self._socket.bytes_written

    def hold(self, resume: Callable[[], None]) -> None:
        if self._stalled:
            resume()
            return
        super().hold(resume)
        if not self._timing_reads:
            self._time_reads()

    def _time_reads(self) -> None:
        self._timing_reads = True
        self._host.loop.call_later(_PATIENCE_SECONDS, self._check_reads, self._socket.bytes_written)

    def _check_reads(self, written_before: int) -> None:
        self._timing_reads = False
        if self._writers and self._socket.bytes_written == written_before:
            self._stalled_at = written_before
            self._release_writers()
        elif self._writers:
            self._time_reads()

    def drop(self, error: OSError) -> None:
        self._send_bye(error)
        self._detach()

    def close(self) -> None:
        self._socket.flush()
        self._socket.close()

    def _send_bye(self, error: OSError) -> None:
        self._dropped = True
        self._host.log("broker", syslog.LOG_WARNING, f"dropped a client: {describe(error)}")
        bye = wire.Message(wire.CONTROL, "bye", describe(error), errnum=error.errno or errno.EPROTO)
        self._socket.finish(bye.encode())

    def _on_close(self, error: OSError | None) -> None:
        if error:
            self._send_bye(error)
        self._detach()

    def _detach(self) -> None:
        self._listener.clients.pop(self, None)
        error = OSError(errno.ENOSYS, "the service has disconnected")
        self._router.detach(self, error)
        self._router.detach(self._window, error)

    def _on_frame(self, body: bytes) -> None:
        message = wire.Message.decode(body)
        self.last_active = self._host.loop.time()
        self._cost_of_message = len(body) + _MESSAGE_COST
        if message.kind != wire.REQUEST or message.topic not in _OWN_TOPICS:
            self._router.receive(self, message)
            return
        reply = wire.Message(wire.RESPONSE, "", None, message.tag)
        try:
            self._handle_own_topic(message)
        except OSError as error:
            reply = wire.error_response(message.tag, error.errno or errno.EINVAL, describe(error))
        if message.tag:
            self.deliver(reply)

    def _handle_own_topic(self, message: wire.Message) -> None:
        match message.topic, message.payload:
            case "event.subscribe", {"topic": str(prefix)}:
                self._prefixes.append(prefix)
            case "event.unsubscribe", {"topic": str(prefix)} if prefix in self._prefixes:
                self._prefixes.remove(prefix)
            case "service.add", {"service": str(name)} if name and "." not in name:
                self._router.offer_service(name, self)
            case "service.remove", {"service": str(name)} if (
                self._router.services.get(name) is self
            ):
                del self._router.services[name]
            case "event.unsubscribe" | "service.remove", _:
                raise OSError(errno.ENOENT, "this handle has no such subscription or service")
            case _:
                raise OSError(errno.EINVAL, f"{message.topic} needs a valid name")


_OWN_TOPICS = {"event.subscribe", "event.unsubscribe", "service.add", "service.remove"}


class Listener:
    """Clients can connect at once, and wait in the socket's backlog until ``start_accepting``."""

    def __init__(self, host: Host, router: Router, path: str) -> None:
        self.host = host
        self.router = router
        self.clients: dict[Client, None] = {}
        self._path = path
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.setblocking(False)
        try:
            self._socket.bind(path)
        except OSError as error:
            self._socket.close()
            raise OSError(error.errno or errno.ENAMETOOLONG, f"{path}: {describe(error)}") from None
        self._socket.listen(socket.SOMAXCONN)

    def close(self) -> None:
        self.host.loop.remove_reader(self._socket.fileno())
        self._socket.close()
        for client in list(self.clients):
            client.close()
        with suppress(FileNotFoundError):
            os.unlink(self._path)

    def start_accepting(self) -> None:
        if self._socket.fileno() >= 0:
            self.host.loop.add_reader(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            connection, _ = self._socket.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                _raise_descriptor_limit()
                # Clients wait in the backlog until a descriptor is free.
                self.host.loop.remove_reader(self._socket.fileno())
                self.host.loop.call_later(_ACCEPT_RETRY, self.start_accepting)
            return
        credentials = connection.getsockopt(
            socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
        )
        self.admit(connection, is_owner=_CREDENTIALS.unpack(credentials)[1] == os.geteuid())

    def admit(self, connection: socket.socket, is_owner: bool) -> None:
        """Serve a client, or tell it why not. The door brings its clients in this way too."""
        client = Client(self, connection)
        self.clients[client] = None
        self.router.attach(client)
        if not is_owner:
            client.drop(OSError(errno.EPERM, "this instance belongs to another user"))
        elif not _has_room_for(connection.fileno()):
            sentence = f"the broker has too many connections ({len(self.clients) - 1}): close some"
            client.drop(OSError(errno.EMFILE, f"{sentence}, or start it with a higher ulimit -Hn"))


def _raise_descriptor_limit() -> None:
    # This is done only when needed, so that the initial program inherits the user's own limit.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _has_room_for(descriptor: int) -> bool:
    """A new descriptor is the lowest that was free, so its number tells how many are in use."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft - _RESERVED_DESCRIPTORS <= descriptor and soft < hard:
        _raise_descriptor_limit()
    return descriptor < hard - min(_RESERVED_DESCRIPTORS, hard // 4)
