"""The Unix socket that clients connect to. Only the instance's owner gets in."""

import errno
import os
import resource
import socket
import struct
import syslog

from flux._errors import describe
from flux._module import Host, Stage
from flux._wire import CONTROL, MAX_BACKLOG, REQUEST, RESPONSE, Message, error_response
from flux_broker.frame_socket import FrameSocket
from flux_broker.router import Port, Router

_CREDENTIALS = struct.Struct("iII")
_ACCEPT_RETRY = 0.1
# What clients must leave for the broker's own files, links and processes.
_RESERVED_DESCRIPTORS = 64


class Client(Port):
    """A connection. Its subscriptions and services are its own, so it handles those requests."""

    def __init__(self, listener: "Listener", connection: socket.socket) -> None:
        super().__init__()
        self._listener = listener
        self._router = listener.router
        self._host = host = listener.host
        self._prefixes: list[str] = []
        self._dropped = False
        self.last_active = host.loop.time()
        self._socket = FrameSocket(
            host.loop, host.turn, connection, self._on_frame, self._on_close, self.note_backlog
        )

    def deliver(self, message: Message) -> None:
        if self._socket.backlog <= MAX_BACKLOG:
            self._socket.send(message.encode())
            self.note_backlog(self._socket.backlog)
        elif not self._dropped:
            sentence = f"this client fell more than {MAX_BACKLOG >> 20} MiB behind its broker"
            self._say_bye(OSError(errno.ENOBUFS, sentence))
            self._host.turn.later(Stage.WORK, self._detach)

    def wants(self, topic: str) -> bool:
        return topic.startswith(tuple(self._prefixes))

    def wait_for(self, congested: Port) -> None:
        if congested is not self:
            self._socket.pause()
            congested.on_relief.append(self._socket.resume)

    def drop(self, error: OSError) -> None:
        self._say_bye(error)
        self._detach()

    def close(self) -> None:
        self._socket.flush()
        self._socket.close()

    def _say_bye(self, error: OSError) -> None:
        self._dropped = True
        self._host.log("broker", syslog.LOG_WARNING, f"dropped a client: {describe(error)}")
        bye = Message(CONTROL, "bye", describe(error), errnum=error.errno or errno.EPROTO)
        self._socket.finish(bye.encode())

    def _on_close(self, error: OSError | None) -> None:
        if error:
            self._say_bye(error)
        self._detach()

    def _detach(self) -> None:
        self._listener.clients.pop(self, None)
        self._router.detach(self, OSError(errno.ENOSYS, "the service has disconnected"))

    def _on_frame(self, body: bytes) -> None:
        message = Message.decode(body)
        self.last_active = self._host.loop.time()
        if message.kind != REQUEST or message.topic not in _OWN_TOPICS:
            self._router.receive(self, message)
            return
        reply = Message(RESPONSE, "", None, message.tag)
        try:
            self._configure(message)
        except OSError as error:
            reply = error_response(message.tag, error.errno or errno.EINVAL, describe(error))
        if message.tag:
            self.deliver(reply)

    def _configure(self, message: Message) -> None:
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

    def __init__(self, host: Host, router: Router, path: str, accepting: bool = True) -> None:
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
        if accepting:
            self.start_accepting()

    def close(self) -> None:
        self.host.loop.remove_reader(self._socket.fileno())
        self._socket.close()
        for client in list(self.clients):
            client.close()
        try:
            os.unlink(self._path)
        except FileNotFoundError:
            pass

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
        client = Client(self, connection)
        self.clients[client] = None
        self.router.attach(client)
        if _CREDENTIALS.unpack(credentials)[1] != os.geteuid():
            client.drop(OSError(errno.EPERM, "this instance belongs to another user"))
        elif not _has_room_for(connection.fileno()):
            sentence = f"the broker has too many connections ({len(self.clients) - 1}): close some"
            client.drop(OSError(errno.EMFILE, f"{sentence}, or start it with a higher ulimit -Hn"))


def _raise_descriptor_limit() -> None:
    # Only at need, so that the initial program inherits the user's own limit.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _has_room_for(descriptor: int) -> bool:
    """A new descriptor is the lowest that was free, so its number tells how many are in use."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft - _RESERVED_DESCRIPTORS <= descriptor and soft < hard:
        _raise_descriptor_limit()
    return descriptor < hard - min(_RESERVED_DESCRIPTORS, hard // 4)
