"""The *door*: the TCP endpoint at which a served leader takes clients from other hosts.

CURVE encrypts it, and admits only the holders of the served directory's secret. Each client gets a
pair of sockets here. One is handed to the local socket's listener, which cannot tell it from a
local client, and so makes it wait, drops it and cleans up after it in the same way. The other is
bridged to the client, as ``flux_common.protocol.door`` describes.
"""

import asyncio
import socket
import syslog
from functools import partial

from flux_broker.boot.certificate import Keys
from flux_broker.overlay.zmq_transport import ZmqTransport
from flux_broker.services.local_socket import Listener
from flux_common.errors import describe
from flux_common.protocol.door import CREDIT, END, OPEN, PROBE_SECONDS, SILENCE_SECONDS, Bridge


class Door:
    """It has a transport of its own, to which its clients are the children."""

    def __init__(self, listener: Listener, keys: Keys, admitted_key: str, endpoint: str) -> None:
        self._listener = listener
        self._host = host = listener.host
        self._bridges: dict[bytes, Bridge] = {}
        self._probe_timer: asyncio.TimerHandle | None = None
        # The kernel cuts a connection off when a probe has not been acknowledged for this long.
        options = {"tbon.tcp_user_timeout": f"{SILENCE_SECONDS}s"}
        self._transport = ZmqTransport(host.loop, options, host.log)
        self._transport.keys = keys
        #: What the contact file gives as ``door_address``.
        self.address = self._transport.bind(endpoint, [admitted_key])
        self._transport.start(self)

    def close(self) -> None:
        """Call this after the listener has closed, so that the clients get its last messages."""
        for peer, bridge in list(self._bridges.items()):
            while bridge.read():
                pass
            self._forget(peer)
        if self._probe_timer:
            self._probe_timer.cancel()
        self._transport.close()

    def from_child(self, peer: bytes, packet: bytes) -> None:
        if bridge := self._bridges.get(peer):
            bridge.receive(packet)
            self._watch(peer, bridge)
        elif packet == OPEN:
            self._open(peer)

    def child_hung_up(self) -> None:
        """ZeroMQ does not say which one it was. The next probe finds out."""

    def from_parent(self, packet: bytes) -> None:
        """A door has no parent."""

    def parent_hung_up(self) -> None:
        """A door has no parent."""

    def _open(self, peer: bytes) -> None:
        try:
            ours, listeners = socket.socketpair()
        except OSError as error:
            self._host.log("broker", syslog.LOG_WARNING, f"dropped a client: {describe(error)}")
            self._transport.send_down(peer, END)
            return
        self._bridges[peer] = bridge = Bridge(ours, partial(self._transport.send_down, peer))
        self._listener.admit(listeners, is_owner=True)
        self._watch(peer, bridge)
        self._probe_later()

    def _watch(self, peer: bytes, bridge: Bridge) -> None:
        loop, descriptor = self._host.loop, bridge.socket.fileno()
        if bridge.wants_read:
            loop.add_reader(descriptor, self._copy, peer, bridge)
        else:
            loop.remove_reader(descriptor)
        if bridge.wants_write:
            loop.add_writer(descriptor, self._copy, peer, bridge)
        else:
            loop.remove_writer(descriptor)

    def _copy(self, peer: bytes, bridge: Bridge) -> None:
        bridge.write()
        bridge.read()
        if bridge.sent_end:
            self._forget(peer)
        else:
            self._watch(peer, bridge)

    def _forget(self, peer: bytes) -> None:
        ours = self._bridges.pop(peer).socket
        self._host.loop.remove_reader(ours.fileno())
        self._host.loop.remove_writer(ours.fileno())
        ours.close()

    def _probe_later(self) -> None:
        if self._bridges and not self._probe_timer:
            self._probe_timer = self._host.loop.call_later(PROBE_SECONDS, self._probe)

    def _probe(self) -> None:
        """A client whose relay was killed, or whose host is gone, shows only as a failed send."""
        self._probe_timer = None
        for peer in list(self._bridges):
            if not self._transport.send_down(peer, CREDIT):
                self._forget(peer)
        self._probe_later()
