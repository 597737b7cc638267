"""A broker's links to its parent and its children, and the routes through them.

``flux_common.protocol.membership`` has what the two ends of a link say to each other. Routes are
what the links report, not what the topology says: a broker that loses its parent turns to the
next ancestor, and keeps its subtree.

Time passes in *ticks* of this broker's own timer, so that its stalls are not held against others.
"""

import asyncio
import errno
import math
import syslog
from collections.abc import Callable
from functools import partial
from typing import Protocol

from flux_broker.overlay.events import Events
from flux_broker.overlay.link import CROWDED, WINDOW, Header, Link, PacketKind
from flux_broker.overlay.membership import Membership, Routes
from flux_broker.overlay.topology import BrokerAddress, TreePosition
from flux_broker.router import Port, Router
from flux_common.formats.units import parse_fsd
from flux_common.module import Host
from flux_common.protocol import membership as protocol
from flux_common.protocol.messages import unreachable
from flux_common.protocol.wire import CONTROL, EVENT, MAX_BACKLOG, REQUEST, Message

_TICKS_TO_TIMEOUT = 30
# How long an ancestor has to adopt us. One that is silent has probably failed with our parent, so
# we soon try the next. Rank 0 is the last, and gets the full timeout.
_TICKS_TO_ADOPT = 3
# How long a closed connection has to come back before its process counts as dead. A network may
# reset one, but within a host only an exit closes it, and just the goodbye is waited for.
_RECONNECT_SECONDS = 3.0
_LOCAL_RECONNECT_SECONDS = 0.25
# That time is counted in steps, so that a stall of this broker uses up only one of them.
_RECONNECT_STEPS = 10
# ZeroMQ reports a hangup a moment before sends to that child begin to fail.
_PROBE_SECONDS = 0.02

_SILENT = "it stopped answering"


class Transport(Protocol):
    """The network. It keeps order, may lose packets when a connection breaks, and never blocks."""

    def start(self, receiver: "Overlay") -> None: ...

    def connect(self, parent: BrokerAddress) -> None:
        """Leave the present parent, if any, and keep trying to reach this one."""

    def send_up(self, packet: bytes) -> None: ...

    def send_down(self, address: bytes, packet: bytes) -> bool:
        """False when that child's connection is gone."""

    def close(self) -> None: ...


class Owner(Host, Protocol):
    """The broker, with what the overlay has to tell it."""

    def on_welcome(self, hostlist: str) -> None: ...

    def stop(self, exit_code: int) -> None: ...

    def on_expelled(self, reason: str) -> None:
        """This broker is no longer part of the instance."""

    def on_child_left(self) -> None: ...


class Overlay:
    _me: protocol.BrokerInfo

    def __init__(
        self, host: Owner, router: Router, position: TreePosition, transport: Transport | None
    ) -> None:
        timeout = parse_fsd(host.attrs["tbon.peer-timeout"])
        self.children: dict[int, Link] = {}
        self.events = Events(
            len(position.topology.levels_below(position.rank)) > 1, self._pass_event
        )
        self.membership = Membership(_TICKS_TO_TIMEOUT, self._evict)
        self._host = host
        self._router = router
        self._position = position
        self._transport = transport
        self._tick_seconds = timeout / _TICKS_TO_TIMEOUT
        endpoint = (
            position.ancestors[0].endpoint if position.rank else host.attrs.get("tbon.endpoint", "")
        )
        local = endpoint.startswith("ipc:")
        self._reconnect_seconds = _LOCAL_RECONNECT_SECONDS if local else _RECONNECT_SECONDS
        self._untried_ancestors = list(position.ancestors)
        self._parent: Link | None = None
        self._routes = Routes(len(position.ancestors))
        #: For each link that was given up, what its child is told if it comes back.
        self._retired_lives: dict[int, PacketKind] = {}
        self._early_hellos: dict[Link, protocol.Hello] = {}
        self.joined = position.rank == 0
        self.shutting_down = False
        self._closed = False
        self._events_taken = 0
        router.outlets["event.publish"] = self.events

    def start(self) -> None:
        host = self._host
        self._me = protocol.BrokerInfo(
            host=host.attrs["hostname"],
            life=host.machine.token(),
            started=host.machine.now(),
            path=1 << len(self._position.ancestors),
            **host.machine.describe(),
        )
        if self._transport:
            self._transport.start(self)
            self._after(self._tick_seconds, self._tick)
        if host.rank == 0:
            self.membership.joined({0: self._me})
        else:
            self._try_next_ancestor()

    def shut_down_children(self) -> None:
        self.shutting_down = True
        for link in self.children.values():
            _tell_child(link, protocol.Shutdown())

    def disconnect(self, rank: int) -> None:
        """Declare a child lost. It exits, and its own children attach to this broker."""
        if rank not in self.children:
            raise OSError(errno.ENOENT, f"rank {rank} is not attached to rank {self._host.rank}")
        self._lose(self.children[rank], "it was disconnected on request")

    def close(self) -> None:
        self._tell_parent(protocol.Goodbye())
        for link in self._links():
            link.flush(math.inf)
            link.closed = True
        self._closed = True

    # Paths, for the router

    def toward(self, rank: int, origin: Port) -> Port:
        link = self._routes.links.get(rank) or self._parent
        if link is None or link is origin or not 0 <= rank < self._host.size:
            raise OSError(errno.EHOSTUNREACH, f"No route to host: rank {rank} is not online")
        return link

    def upstream(self) -> Port | None:
        if self._host.rank and not self._parent:
            raise OSError(errno.EHOSTUNREACH, "No route to host: this broker has no parent")
        return self._parent

    # Packets, from the transport

    def from_parent(self, packet: bytes) -> None:
        link, header = self._parent, Header.of(packet)
        if not link or not header or header.life != link.life:
            return
        if header.kind == PacketKind.MOVE_ON:
            self._lose(link, "it no longer knows this broker")
        elif header.kind != PacketKind.RESET:
            self._receive(link, header, packet)
        elif link.welcomed:
            self._expel(f"rank {link.peer} has declared this broker lost")
        else:
            self._lose(link, "it refused this broker")

    def from_child(self, address: bytes, packet: bytes) -> None:
        header = Header.of(packet)
        if not header or self._closed:
            return
        link = self.children.get(header.sender)
        if not link or link.life != header.life:
            # An unknown link that acknowledges something was made to an earlier process of ours.
            if header.life in self._retired_lives or header.ack:
                self._refuse(address, header.life)
                return
            if link:
                self._lose(link, "it was started again")
            link = self.children[header.sender] = self._new_link(header.sender, header.life)
            self._make_room_for_children()
        link.address = address
        self._receive(link, header, packet)

    def parent_hung_up(self) -> None:
        if self._parent and self._parent.welcomed:
            self._await_reconnection(self._parent)

    def child_hung_up(self) -> None:
        """Some child's connection has closed. Sending to each tells which."""
        self._after(_PROBE_SECONDS, self._probe_children)

    # Links

    def _links(self) -> list[Link]:
        return [*self.children.values(), *([self._parent] if self._parent else [])]

    def _new_link(self, peer: int, life: int) -> Link:
        link = Link(self._host.turn, self._host.rank, peer, life, self._transmit, self._overflowed)
        self._router.attach(link)
        return link

    def _transmit(self, link: Link, packet: bytes) -> None:
        assert self._transport
        if link is self._parent:
            self._transport.send_up(packet)
        elif not self._transport.send_down(link.address, packet):
            self._await_reconnection(link)

    def _refuse(self, address: bytes, life: int) -> None:
        assert self._transport
        kind = self._retired_lives.get(life, PacketKind.MOVE_ON)
        self._transport.send_down(address, Header(kind, self._host.rank, life).pack())

    def _receive(self, link: Link, header: Header, packet: bytes) -> None:
        # A dead peer's last packets may be read after its hangup. The next send shows that a child
        # is dead, but not that a parent is, so only an echo proves that a parent is alive.
        if link.reconnection_timer and (header.kind == PacketKind.ECHO or link is not self._parent):
            link.reconnection_timer.cancel()
            link.reconnection_timer = None
        for message in link.receive(header, packet):
            if link.closed:
                break
            if message.kind == EVENT:
                self.events.receive(message)
            elif message.kind != CONTROL or message.tag:
                self._router.receive(link, message)
            elif link is self._parent:
                self._parent_says(link, protocol.FROM_PARENT.unpack(message.payload))
            else:
                self._child_says(link, protocol.FROM_CHILD.unpack(message.payload))

    def _after(self, seconds: float, callback: Callable[[], None]) -> asyncio.TimerHandle:
        return self._host.loop.call_later(seconds, lambda: None if self._closed else callback())

    def _tick(self) -> None:
        self._after(self._tick_seconds, self._tick)
        self.membership.tick()
        for link in self._links():
            link.silent_ticks += 1
            adopting = link is self._parent and not link.welcomed
            limit = _TICKS_TO_ADOPT if adopting and self._untried_ancestors else _TICKS_TO_TIMEOUT
            # A first join is limited by broker.quorum-timeout instead.
            if link.silent_ticks > limit and (self.joined or not adopting):
                self._lose(link, _SILENT)
            else:
                link.pulse()

    def _probe_children(self) -> None:
        for link in self.children.values():
            link.pulse()

    def _await_reconnection(self, link: Link) -> None:
        if not link.reconnection_timer:
            link.reconnection_timer = self._after(
                0, partial(self._probe_or_lose, link, _RECONNECT_STEPS)
            )

    def _probe_or_lose(self, link: Link, steps_left: int) -> None:
        if not steps_left:
            self._lose(link, "its connection closed")
        elif not link.closed:
            again = partial(self._probe_or_lose, link, steps_left - 1)
            link.reconnection_timer = self._after(self._reconnect_seconds / _RECONNECT_STEPS, again)
            link.pulse(PacketKind.PROBE)

    def _overflowed(self, link: Link) -> None:
        if link is not self._parent:
            self._lose(link, f"it fell more than {MAX_BACKLOG >> 20} MiB behind")

    def _make_room_for_children(self) -> None:
        """A child that is made to wait may still send a full window, and one packet more."""
        if self._parent:
            self._parent.crowded_at = CROWDED + 2 * WINDOW * len(self.children)

    def _lose(self, link: Link, reason: str, level: int = syslog.LOG_ERR) -> None:
        if link.closed:
            return
        info = self._routes.brokers.get(link.peer)
        name = f"{info.host} (rank {link.peer})" if info and info.host else f"rank {link.peer}"
        self._host.log("overlay", level, f"lost {name}: {reason}")
        self._close_link(link, f"No route to host: lost {name}: {reason}")
        if link is not self._parent:
            self._forget_child(link, reason)
        elif self._untried_ancestors and not self.shutting_down:
            self._try_next_ancestor()
        else:
            # If only our own link is cut, the children can still reach rank 0 without us.
            if not (link.welcomed and reason == _SILENT):
                self.shut_down_children()
            self._expel(f"lost {name}: {reason}")

    def _close_link(self, link: Link, sentence: str) -> None:
        link.closed = True
        self._router.detach(link, OSError(errno.EHOSTUNREACH, sentence))

    # The parent

    def _try_next_ancestor(self) -> None:
        assert self._transport
        address = self._untried_ancestors.pop(0)
        self._transport.connect(address)
        self._parent = self._new_link(address.rank, self._host.machine.token())
        self._router.outlets["log.append"] = self._parent
        self._make_room_for_children()
        self._me = self._me._replace(parent=address.rank)
        brokers = {self._host.rank: self._me, **self._routes.brokers}
        self._tell_parent(protocol.Hello(brokers, self.events.latest if self.joined else None))

    def _tell_parent(self, news: protocol.FromChild) -> None:
        if self._parent:
            self._parent.deliver(Message(CONTROL, "", protocol.FROM_CHILD.pack(news)))

    def _expel(self, reason: str) -> None:
        if self._parent:
            self._close_link(self._parent, f"No route to host: {reason}")
        self._parent = None
        self._host.on_expelled(reason)

    def _parent_says(self, link: Link, news: protocol.FromParent) -> None:
        match news:
            case protocol.Welcome():
                link.welcomed = True
                if not self.joined:
                    self._join(news)
            case protocol.Shutdown():
                self.shut_down_children()
                self._host.stop(0)
            case _:
                unreachable(news)

    def _join(self, welcome: protocol.Welcome) -> None:
        self.joined = True
        self.events.latest = welcome.last_event
        self._host.on_welcome(welcome.hostlist)
        for child, hello in list(self._early_hellos.items()):
            self._on_hello(child, hello)
        self._early_hellos.clear()

    # The children

    def _child_says(self, link: Link, news: protocol.FromChild) -> None:
        match news:
            case protocol.Hello():
                if self.joined:
                    self._on_hello(link, news)
                elif news.last_event is None:
                    self._early_hellos[link] = news
                else:
                    self._lose(link, "this broker cannot adopt it before it has joined")
            case protocol.Joined():
                self._on_joined(link, news.brokers)
            case protocol.Gone():
                self._on_gone(link, news.lost, news.detached)
            case protocol.EventsTaken():
                link.events_taken = max(link.events_taken, news.last_event)
                self._report_events_taken()
            case protocol.Goodbye():
                self._lose(link, protocol.LEFT_IN_ORDER, syslog.LOG_DEBUG)
            case _:
                unreachable(news)

    def _on_hello(self, link: Link, hello: protocol.Hello) -> None:
        missed = [] if hello.last_event is None else self.events.since(hello.last_event)
        if missed is None:
            self._lose(link, "it has missed more events than are kept")
            return
        link.welcomed = True
        link.events_taken = self.events.latest if hello.last_event is None else hello.last_event
        _tell_child(link, protocol.Welcome(self.events.latest, self._host.attrs["hostlist"]))
        for frame in missed:
            link.send_frame(frame)
        if self.shutting_down:
            _tell_child(link, protocol.Shutdown())
        self._on_joined(link, hello.brokers)

    def _on_joined(self, link: Link, brokers: dict[int, protocol.BrokerInfo]) -> None:
        brokers = self._routes.add(link, protocol.decoded_brokers(brokers))
        self._tell_parent(protocol.Joined(brokers))
        if self._host.rank == 0:
            self.membership.joined(brokers)

    def _on_gone(self, link: Link, lost: dict[int, str], detached: list[int]) -> None:
        lost = {rank: lost[rank] for rank in self._routes.remove(link, list(lost))}
        detached = self._routes.remove(link, detached)
        self._tell_parent(protocol.Gone(lost, detached))
        if self._host.rank == 0:
            self.membership.gone(lost, detached)

    def _forget_child(self, link: Link, reason: str) -> None:
        del self.children[link.peer]
        self._early_hellos.pop(link, None)
        # When a child is silent, it may be we who are cut off. Then only rank 0 can judge it.
        in_doubt = reason == _SILENT and self._host.rank != 0
        self._retired_lives[link.life] = PacketKind.MOVE_ON if in_doubt else PacketKind.RESET
        self._refuse(link.address, link.life)
        self._on_gone(link, {link.peer: reason}, list(self._routes.links))
        self._report_events_taken()
        self._host.on_child_left()

    def _evict(self, rank: int) -> None:
        self._routes.links[rank].deliver(Message(REQUEST, "broker.evict", rank=rank))

    def _pass_event(self, event: Message, frame: bytes) -> None:
        for link in self.children.values():
            if link.welcomed:
                link.send_frame(frame)
        self._router.distribute(event)
        if event.tag == self.events.latest_marked:
            self._report_events_taken()

    def _report_events_taken(self) -> None:
        below = [link.events_taken for link in self.children.values() if link.welcomed]
        taken = min([self.events.latest_marked, *below])
        if taken > self._events_taken:
            self._events_taken = taken
            if self._parent:
                self._tell_parent(protocol.EventsTaken(taken))
            else:
                self.events.taken_by_all(taken)


def _tell_child(link: Link, news: protocol.FromParent) -> None:
    link.deliver(Message(CONTROL, "", protocol.FROM_PARENT.pack(news)))
