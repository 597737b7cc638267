"""The transport over ZeroMQ: a ROUTER for the children, a DEALER for the parent.

High-water marks are off, because ZeroMQ drops or blocks at them; a link's window bounds the queues.
A DEALER gets a new routing id for each connection, so no id is ever a duplicate.

CURVE alone admits any client that knows the server's public key, so a ZAP handler (ZeroMQ's
RFC 27) checks each client's own key. It must be there before the ROUTER listens.
"""

import asyncio
import errno
import os
import syslog
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

import zmq
from zmq.utils import z85
from zmq.utils.monitor import parse_monitor_message

from flux_broker.boot.certificate import Keys
from flux_broker.overlay.overlay import Receiver
from flux_broker.overlay.topology import BrokerAddress
from flux_broker.system.rundir import make_room_for_socket
from flux_common.formats.units import parse_fsd

# Plain integers: arithmetic on pyzmq's enums costs microseconds for each packet.
_NOWAIT = int(zmq.DONTWAIT)
_MORE = int(zmq.DONTWAIT | zmq.SNDMORE)
_EVENTS = int(zmq.EVENTS)
_POLLIN = int(zmq.POLLIN)
_send = zmq.backend.Socket.send
_get = zmq.backend.Socket.get

_GOODBYE_MILLISECONDS = 1000
_PACKETS_PER_TURN = 256
_TIMEOUTS = {"tbon.connect_timeout": zmq.CONNECT_TIMEOUT, "tbon.tcp_user_timeout": zmq.TCP_MAXRT}


def _failure(doing: str, error: zmq.ZMQError) -> OSError:
    return OSError(error.errno, f"{doing}: {zmq.strerror(error.errno or errno.EINVAL)}")


class _WatchedSocket:
    """A socket on the loop. Its descriptor is edge-triggered, and a send may consume the edge."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        socket: zmq.Socket[bytes],
        read_one: Callable[[zmq.Socket[bytes]], None],
    ) -> None:
        self.socket = socket
        self._loop = loop
        self._read_one = read_one
        self._descriptor = socket.fileno()
        self._open = True
        loop.add_reader(self._descriptor, self._drain)
        loop.call_soon(self._drain)

    def recheck(self) -> None:
        if self._readable():
            self._loop.call_soon(self._drain)

    def close(self, linger: int) -> None:
        self._open = False
        self._loop.remove_reader(self._descriptor)
        self.socket.close(linger)

    def _readable(self) -> bool:
        return self._open and bool(_get(self.socket, _EVENTS) & _POLLIN)  # type: ignore[operator]

    def _drain(self) -> None:
        try:
            for _ in range(_PACKETS_PER_TURN):
                if not self._readable():
                    return
                self._read_one(self.socket)
        except Exception:
            self.recheck()
            raise
        self.recheck()


class ZmqTransport:
    keys: Keys
    #: Whether names are looked up as IPv6 addresses.
    ipv6 = False
    _receiver: Receiver

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        attrs: Mapping[str, str],
        log: Callable[[str, int, str], None],
    ) -> None:
        #: Called when the parent does not admit our key.
        self.on_refused: Callable[[], None] = lambda: None
        self._log = log
        self._loop = loop
        self._attrs = attrs
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._listening: zmq.Socket[bytes] | None = None
        self._socket_file: str | None = None
        self._zap: zmq.Socket[bytes] | None = None
        self._key_checker: _WatchedSocket | None = None
        self._admitted: set[bytes] = set()
        self._down: list[_WatchedSocket] = []
        self._up: list[_WatchedSocket] = []
        self._monitors = 0

    def bind(self, endpoint: str, admit: Iterable[str] = ()) -> str:
        """Listen for children, and return the endpoint that they should connect to.

        Only those with a public key in ``admit`` get in. With no keys, only our user's processes.
        """
        self._listening = router = self._socket(zmq.ROUTER)
        router.router_mandatory = True
        router.backlog = 4096
        router.ipv6 = "[" in endpoint or self.ipv6
        self._admitted = {z85.decode(key) for key in admit}
        if self._admitted:
            self._zap = self._context.socket(zmq.REP)
            self._zap.bind("inproc://zeromq.zap.01")
            router.curve_server = True
            router.curve_secretkey = self.keys.secret.encode()
        else:
            assert endpoint.startswith("ipc://")
            router.ipc_filter_uid = os.geteuid()
        path = endpoint.removeprefix("ipc://") if endpoint.startswith("ipc://") else None
        if path:
            make_room_for_socket(path)  # ZeroMQ would unlink whatever is there.
        try:
            router.bind(endpoint)
        except zmq.ZMQError as error:
            raise _failure(f"cannot listen on {endpoint}", error) from None
        self._socket_file = path
        return router.getsockopt_string(zmq.LAST_ENDPOINT)

    def start(self, receiver: Receiver) -> None:
        self._receiver = receiver
        if self._zap:
            self._key_checker = _WatchedSocket(self._loop, self._zap, self._check_key)
        if self._listening:
            self._down = self._watch(self._listening, self._read_child, receiver.child_hung_up)

    def connect(self, parent: BrokerAddress) -> None:
        self._close(self._up, 0)
        dealer = self._socket(zmq.DEALER)
        dealer.reconnect_ivl = 20
        dealer.reconnect_ivl_max = 200
        dealer.ipv6 = "[" in parent.endpoint or self.ipv6
        if parent.key:
            dealer.curve_serverkey = parent.key.encode()
            dealer.curve_publickey = self.keys.public.encode()
            dealer.curve_secretkey = self.keys.secret.encode()
        self._up = self._watch(dealer, self._read_parent, self._receiver.parent_hung_up)
        try:
            dealer.connect(parent.endpoint)
        except zmq.ZMQError as error:
            raise _failure(f"cannot connect to {parent.endpoint}", error) from None

    def send_up(self, packet: bytes) -> None:
        try:
            _send(self._up[0].socket, packet, _NOWAIT)
        except zmq.Again:
            pass  # ZeroMQ has given the connection up, which the link will notice.
        self._up[0].recheck()

    def send_down(self, address: bytes, packet: bytes) -> bool:
        router = self._down[0]
        try:
            _send(router.socket, address, _MORE)
            _send(router.socket, packet, _NOWAIT)
        except zmq.ZMQError as error:
            if error.errno not in (errno.EHOSTUNREACH, errno.EAGAIN):
                raise
            return False
        finally:
            router.recheck()
        return True

    def close(self) -> None:
        self._close(self._up, _GOODBYE_MILLISECONDS)
        self._close(self._down, _GOODBYE_MILLISECONDS)
        if self._key_checker:
            self._key_checker.close(0)
        # With a monitor, libzmq now and then never ends a context, whatever the linger (its
        # issues 1279 and 2330). The goodbye has had its time by then, so we need not wait.
        ending = threading.Thread(target=self._context.destroy, args=(0,), daemon=True)
        ending.start()
        ending.join(2 * _GOODBYE_MILLISECONDS / 1000)
        if self._socket_file:
            with suppress(OSError):
                os.unlink(self._socket_file)

    def _socket(self, kind: int) -> zmq.Socket[bytes]:
        socket = self._context.socket(kind)
        socket.sndhwm = socket.rcvhwm = 0
        for name, option in _TIMEOUTS.items():
            if name in self._attrs:
                socket.set(option, int(min(parse_fsd(self._attrs[name]) * 1000, 2**31 - 1)))
        return socket

    def _watch(
        self,
        socket: zmq.Socket[bytes],
        read_one: Callable[[zmq.Socket[bytes]], None],
        on_hangup: Callable[[], None],
    ) -> list[_WatchedSocket]:
        def read_hangup(monitor: zmq.Socket[bytes]) -> None:
            event = parse_monitor_message(monitor.recv_multipart(_NOWAIT))["event"]
            if event == zmq.EVENT_DISCONNECTED:
                on_hangup()
            else:
                self.on_refused()

        self._monitors += 1
        events = zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_FAILED_AUTH
        monitor = socket.get_monitor_socket(events, f"inproc://{self._monitors}")
        return [
            _WatchedSocket(self._loop, socket, read_one),
            _WatchedSocket(self._loop, monitor, read_hangup),
        ]

    def _close(self, pair: list[_WatchedSocket], linger: int) -> None:
        if pair:
            pair[0].socket.disable_monitor()
            pair.pop().close(0)
            pair.pop().close(linger)

    def _check_key(self, zap: zmq.Socket[bytes]) -> None:
        version, request, _, address, _, mechanism, *credentials = zap.recv_multipart(_NOWAIT)
        admitted = mechanism == b"CURVE" and credentials[0] in self._admitted
        zap.send_multipart([version, request, b"200" if admitted else b"400", b"", b"", b""])
        if not admitted:
            text = f"refused a connection from {address.decode()}: its key is not of this instance"
            self._log("overlay", syslog.LOG_WARNING, text)

    def _read_child(self, router: zmq.Socket[bytes]) -> None:
        self._receiver.from_child(router.recv(_NOWAIT), router.recv(_NOWAIT))

    def _read_parent(self, dealer: zmq.Socket[bytes]) -> None:
        self._receiver.from_parent(dealer.recv(_NOWAIT))
