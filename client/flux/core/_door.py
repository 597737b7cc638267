"""The relay that carries one connection to the door of a leader on another host.

It is a process of its own, with the client's socket as its standard input, as ssh is for an ssh
URI. So the client loads no ZeroMQ and may fork or be suspended, and what it wrote just before it
exited still arrives. See ``flux_common.protocol.door``.
"""

import errno
import os
import socket
import sys
from contextlib import suppress

import zmq
from zmq.utils.monitor import recv_monitor_message

from flux.core._relay import greeting
from flux_common.errors import describe, invalid
from flux_common.host.contact import SECRET_FILE, Contact, join_secret, read_contact
from flux_common.protocol.door import END, OPEN, PROBE_SECONDS, SILENCE_SECONDS, Bridge

_CONNECT_SECONDS = 10
_DAY_MILLISECONDS = 86_400_000
# ZeroMQ tells of a closed connection a moment before it hands over the last packets.
_LAST_PACKETS_MILLISECONDS = 200


def main() -> None:
    """The one argument is the served directory."""
    client = socket.socket(fileno=0)
    with suppress(ConnectionError):
        try:
            door, monitor = _dial(sys.argv[1])
        except OSError as error:
            client.sendall(greeting(error.errno or errno.EIO, describe(error)))
        else:
            client.sendall(greeting())
            _carry(client, door, monitor)
    os._exit(0)  # Nothing is left to send, and ending a context that has a monitor can hang.


def _dial(directory: str) -> tuple[zmq.Socket[bytes], zmq.Socket[bytes]]:
    """A socket that the leader has admitted, and a monitor that is readable once it is cut off."""
    contact = read_contact(directory)
    door: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
    door.sndhwm = door.rcvhwm = 0  # Credit bounds the queues.
    # A new connection would have lost what was under way, so we exit before one is tried. With
    # reconnection turned off, ZeroMQ would drop the packets that came just before a hangup.
    door.reconnect_ivl = _DAY_MILLISECONDS
    door.heartbeat_ivl = PROBE_SECONDS * 1000
    door.heartbeat_timeout = SILENCE_SECONDS * 1000
    door.ipv6 = "[" in contact.door_address
    monitor = door.get_monitor_socket(
        zmq.EVENT_HANDSHAKE_SUCCEEDED
        | zmq.EVENT_HANDSHAKE_FAILED_AUTH
        | zmq.EVENT_CLOSED
        | zmq.EVENT_DISCONNECTED
    )
    try:
        door.curve_publickey, door.curve_secretkey = join_secret(directory)
        door.curve_serverkey = contact.public_key.encode()
        door.connect(contact.door_address)
    except zmq.ZMQError as error:
        raise invalid(f"the contact file or the secret in {directory} is damaged") from error
    if not monitor.poll(_CONNECT_SECONDS * 1000):
        raise _unreachable(directory, contact, f"did not answer within {_CONNECT_SECONDS} seconds")
    event = recv_monitor_message(monitor)["event"]
    if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
        secret = os.path.join(directory, SECRET_FILE)
        raise OSError(errno.EACCES, f"the leader on {contact.host} refused the secret {secret}")
    if event != zmq.EVENT_HANDSHAKE_SUCCEEDED:
        raise _unreachable(directory, contact, "cannot be reached")
    return door, monitor


def _unreachable(directory: str, contact: Contact, symptom: str) -> OSError:
    leader = f"the leader of {directory} on {contact.host} {symptom} at {contact.door_address}"
    advice = f"if it has ended, start another with 'flux serve {directory}'"
    return OSError(errno.EHOSTUNREACH, f"{leader}: {advice}")


def _carry(client: socket.socket, door: zmq.Socket[bytes], monitor: zmq.Socket[bytes]) -> None:
    """Copy both ways, until the leader's side has ended and the client has all that it sent."""

    def send(packet: bytes) -> None:
        with suppress(zmq.Again):  # The connection has gone, which the monitor will tell.
            door.send(packet, zmq.DONTWAIT)

    bridge = Bridge(client, send)
    send(OPEN)
    poller = zmq.Poller()
    poller.register(door, zmq.POLLIN)
    poller.register(monitor, zmq.POLLIN)
    while not bridge.received_end:
        poller.register(client, zmq.POLLIN * bridge.wants_read | zmq.POLLOUT * bridge.wants_write)
        ready = dict(poller.poll())
        if door in ready:
            bridge.receive(door.recv())
        elif monitor in ready and not door.poll(_LAST_PACKETS_MILLISECONDS):
            bridge.receive(END)
        if client.fileno() in ready:
            bridge.write()
            bridge.read()
    # A client that is still writing must notice the end, or it would never turn to reading.
    client.shutdown(socket.SHUT_RD)
    client.setblocking(True)
    bridge.write()
