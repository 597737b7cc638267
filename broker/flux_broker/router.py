"""Moves messages between ports: clients, modules, and links to other brokers.

Every request that wants an answer is a ``Call`` in each router that it passes, under a tag of
that router's own. Responses, cancels and credit follow the calls back and forth. So when a port
goes away, the router knows exactly which requests to fail and which to cancel, and no request is
left without an answer, whatever died.

Whoever writes can be made to wait. A port reports its backlog, and the router tells a port that
feeds a congested one to ``wait_for`` it. That reaches one hop. For a service on another rank, a
writer sends a request with the flag ``RECEIPT`` after its own. It takes the same path, and the last
router answers it, in place of the service, once the service has room for more.
"""

import errno
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from flux_common.errors import describe
from flux_common.module.base import no_service
from flux_common.protocol import wire

#: With this many bytes waiting for a port, those who feed it are made to wait.
CONGESTED = 8 << 20
RECEIPT = 1 << 8


class Port:
    """One party that the router moves messages to and from. This base class drops them."""

    #: Whether it leads to another broker.
    remote = False

    def __init__(self) -> None:
        #: The open calls that this port has made, and those that it owes an answer, by tag.
        self.made: dict[int, Call] = {}
        self.served: dict[int, Call] = {}
        self.backlog = 0
        self.congested = False
        self.on_relief: list[Callable[[], None]] = []
        self._writers: list[Callable[[], None]] = []

    def deliver(self, message: wire.Message) -> None:
        """Queue a message, without calling the router. ``OSError`` if it cannot be encoded."""

    def wants(self, topic: str) -> bool:
        """Whether an event is for this port."""
        return False

    def wait_for(self, congested: "Port") -> None:
        """Send no more until another port has caught up, if this port can wait."""

    def note_remote_request(self, rank: int, topic: str) -> None:
        """Hear that the request which this port has just made has left for another broker."""

    def hold(self, resume: Callable[[], None]) -> None:
        """Keep a writer waiting for this congested port, and call ``resume`` when it may go on."""
        self._writers.append(resume)

    def note_backlog(self, size: int) -> None:
        self.backlog = size
        self.congested = size > CONGESTED
        while self.on_relief and not self.congested:
            self.on_relief.pop()()
        if self._writers and not self.congested:
            self._release_writers()

    def _release_writers(self) -> None:
        writers, self._writers = self._writers, []
        for resume in writers:
            resume()


@dataclass(slots=True)
class Call:
    origin: Port
    origin_tag: int
    target: Port
    tag: int
    streaming: bool
    throttled: bool = False


class Paths(Protocol):
    """Where other ranks are."""

    def toward(self, rank: int, origin: Port) -> Port:
        """The next hop to a rank. Raises EHOSTUNREACH."""

    def upstream(self) -> Port | None: ...


class Router:
    paths: Paths

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.services: dict[str, Port] = {}
        #: For each topic whose service only passes the work on, the port whose backlog counts.
        self.outlets: dict[str, Port] = {}
        #: Stands for the service in the call of a receipt, and ignores a cancel.
        self._receipts = Port()
        self._ports: dict[Port, None] = {}
        self._last_tag = 0

    def attach(self, port: Port) -> None:
        self._ports[port] = None

    def detach(self, port: Port, error: OSError) -> None:
        """Fail what a port owed with ``error``, and cancel what it was waiting for."""
        self._ports.pop(port, None)
        self.withdraw_services(port)
        for call in list(port.made.values()):
            self._abandon(call)
        for call in list(port.served.values()):
            self._fail(call, error)
        port.note_backlog(0)

    def offer_service(self, name: str, port: Port) -> None:
        if self.services.setdefault(name, port) is not port:
            raise OSError(errno.EEXIST, f"a service named {name} is registered already")

    def withdraw_services(self, port: Port) -> None:
        for name in [name for name, owner in self.services.items() if owner is port]:
            del self.services[name]

    def distribute(self, event: wire.Message) -> None:
        """Hand an event to the subscribers on this rank."""
        for port in self._ports:
            if port.wants(event.topic):
                port.deliver(event)

    def receive(self, origin: Port, message: wire.Message) -> None:
        if message.kind == wire.REQUEST:
            self._request(origin, message)
        elif message.kind == wire.RESPONSE:
            self._response(origin, message)
        elif message.kind == wire.CONTROL and (call := origin.made.get(message.tag)):
            if message.topic == "cancel":
                self._control(call, "cancel")
            elif message.topic == "credit" and isinstance(message.payload, int):
                self._control(call, "credit", message.payload)

    def _request(self, origin: Port, message: wire.Message) -> None:
        origin_tag, rank = message.tag, message.rank
        try:
            target = outlet = self._target(origin, message)
            if not target.remote:
                outlet = self.outlets.get(message.topic, target)
                if message.flags & RECEIPT:
                    target = self._receipts
            if origin_tag:
                message.tag = self._last_tag = self._last_tag + 1
            target.deliver(message)
        except OSError as error:
            if origin_tag:
                origin.deliver(_refusal(origin_tag, error))
            return
        if origin_tag:
            call = Call(
                origin, origin_tag, target, message.tag, bool(message.flags & wire.STREAMING)
            )
            origin.made[origin_tag] = target.served[call.tag] = call
        if target is self._receipts:
            answer = partial(
                self._response, target, wire.Message(wire.RESPONSE, "", None, message.tag)
            )
            if outlet.congested:
                outlet.hold(answer)
            else:
                answer()
            return
        if outlet.congested:
            origin.wait_for(outlet)
        if target.remote:
            origin.note_remote_request(rank, message.topic)

    def _target(self, origin: Port, message: wire.Message) -> Port:
        rank = message.rank
        if rank == wire.UPSTREAM:
            message.rank = wire.ANY_RANK
        elif rank != wire.ANY_RANK and rank != self.rank:
            return self.paths.toward(rank, origin)
        elif port := self.services.get(message.topic.partition(".")[0]):
            return port
        if rank != self.rank and (port := self.paths.upstream()):
            return port
        raise no_service(message.topic)

    def _response(self, target: Port, message: wire.Message) -> None:
        call = target.served.get(message.tag)
        if call is None:
            return
        message.tag = call.origin_tag
        try:
            call.origin.deliver(message)
        except OSError as error:
            self._control(call, "cancel")
            self._fail(call, error)
            return
        # A service waits for a link, but not for one client that is slow to read its answers.
        if call.origin.congested and call.origin.remote:
            target.wait_for(call.origin)
        if message.errnum or not call.streaming:
            self._forget(call)
        elif call.origin.congested and not call.throttled:
            # Each stream has its window, but a caller may have thousands of streams.
            self._throttle(call, True)
            call.origin.on_relief.append(partial(self._throttle, call, False))

    def _throttle(self, call: Call, throttled: bool) -> None:
        call.throttled = throttled
        if call.tag in call.target.served:
            self._control(call, "credit", -wire.STREAM_WINDOW if throttled else wire.STREAM_WINDOW)

    def _control(self, call: Call, topic: str, payload: int | None = None) -> None:
        call.target.deliver(wire.Message(wire.CONTROL, topic, payload, call.tag))

    def _abandon(self, call: Call) -> None:
        self._forget(call)
        self._control(call, "cancel")

    def _fail(self, call: Call, error: OSError) -> None:
        self._forget(call)
        call.origin.deliver(_refusal(call.origin_tag, error))

    def _forget(self, call: Call) -> None:
        call.origin.made.pop(call.origin_tag, None)
        call.target.served.pop(call.tag, None)


def _refusal(tag: int, error: OSError) -> wire.Message:
    # The sentence may quote a topic, which may be as long as a message.
    return wire.error_response(tag, error.errno or errno.EIO, describe(error)[:1000])
