"""Rank 0 of a served instance. It admits nodes, and can exit without ending them.

To make one, as a simulator does:

    attrs = attributes.initial({"statedir": ..., "broker.grace": "10m", ...})
    leader = Leader(loop, turn, machine, transport, attrs, config, show_log)
    leader.on_ready = ...  # Publish a Contact with leader.epoch and the transport's address.
    loop.create_task(leader.run(leader.wait_for_stop))

``leader.hand_over()`` and then ``leader.stop(0)`` is what SIGTERM does.
"""

import asyncio
import syslog
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from flux_broker.broker import Broker
from flux_broker.overlay.events import before_first_event
from flux_broker.overlay.link import Header, Link, PacketKind, body_of
from flux_broker.overlay.overlay import TICKS_TO_TIMEOUT, Overlay, Owner, Transport
from flux_broker.overlay.topology import Topology, TreePosition
from flux_broker.router import Router
from flux_broker.served.admission import packet_of
from flux_broker.served.roster import Roster
from flux_broker.services import attributes
from flux_common.errors import describe
from flux_common.formats.hostlist import Hostlist
from flux_common.module import Machine, Turn
from flux_common.protocol import membership as protocol
from flux_common.protocol.wire import loads

_MAX_GROUP = 1 << 16
# So many answers are remembered, for applications that come again.
_MAX_ANSWERS = 1024

_Reply = Callable[[protocol.Answer], None]


class Leader(Broker):
    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        turn: Turn,
        machine: Machine,
        transport: Transport,
        attrs: dict[str, str],
        config: dict[str, Any],
        show_log: Callable[[str], None],
    ) -> None:
        attrs["broker.boot-method"] = "serve"
        position = TreePosition(0, Topology([0]), [], [attrs["hostname"]])
        super().__init__(loop, turn, machine, transport, position, attrs, config, show_log)
        #: Called once the KVS is open, and so no other instance can be using the directory.
        self.on_claimed: Callable[[], None] = lambda: None
        #: By the number in each application's header. None means that it is being stored.
        self._answers: dict[int, protocol.Answer | None] = {}
        self._announced_size = 0

    @property
    def epoch(self) -> int:
        return self._roster.epoch

    async def wait_for_stop(self) -> int:
        """What a leader does in place of an initial program."""
        await self._until(lambda: self.exit_code is not None)
        return 0

    def hand_over(self) -> None:
        self.handing_over = not self.ending

    def begin_ending(self, signal: int = 0) -> None:
        super().begin_ending(signal)
        if self.ending:
            self._roster.disband()

    def stop(self, exit_code: int) -> None:
        self.hand_over()  # Unless it was told to end the instance, a leader takes no job with it.
        super().stop(exit_code)

    def greeting(self, last_event: int) -> protocol.Welcome:
        return protocol.Welcome(last_event, attributes.for_nodes(self.attrs), self.config)

    def _make_overlay(self, transport: Transport | None) -> Overlay:
        overlay = _LeaderOverlay(self, self.router, self._position, transport, self._on_application)
        self._roster = overlay.roster
        return overlay

    async def _load(self) -> None:
        # The other modules must find the last leader's nodes detached when they start.
        await self.loader.load("kvs", [])
        await self._roster.restore(self._builtin)
        self._note_size()
        self.overlay.events.skip_to(before_first_event(self.epoch))
        self.on_claimed()
        await super()._load()

    def _note_size(self) -> None:
        self.size = self._roster.next_rank
        self.attrs["size"] = str(self.size)

    def _heartbeat(self) -> None:
        super()._heartbeat()
        if self._announced_size != self.size:
            self._announced_size = self.size
            self.overlay.events.publish("overlay.grown", protocol.Grown(self.size))

    async def _shut_down(self) -> None:
        self.hand_over()
        await super()._shut_down()

    async def _see_children_off(self) -> None:
        if self.ending and (hosts := self._roster.detached_hosts):
            text = f"out of touch at the shutdown: {Hostlist(hosts).encode()}"
            outlook = f"may keep its tasks for the grace period of {self.attrs['broker.grace']}"
            self.log("broker", syslog.LOG_WARNING, f"{text}. A node that misses it {outlook}")
        await super()._see_children_off()

    def _all_children_are_here(self) -> bool:
        return not self._roster.awaits_nodes

    def _on_application(self, life: int, fields: list[Any], reply: _Reply) -> None:
        if self.handing_over or not self.modules_loaded:
            return  # The next leader will answer.
        size = fields[-1]
        if refusal := protocol.refusal_of(fields[0], self.attrs["version"]):
            reply(refusal)
        elif self.ending:
            reply(protocol.Refusal("the instance is shutting down"))
        elif not (isinstance(size, int) and 0 < size <= _MAX_GROUP):
            reply(protocol.Refusal(f"at most {_MAX_GROUP} brokers can join together"))
        elif life not in self._answers:
            self._answers[life] = None
            if len(self._answers) > _MAX_ANSWERS:
                del self._answers[next(iter(self._answers))]
            self._builtin.spawn(self._admit(life, size, reply))
        elif answer := self._answers[life]:
            reply(answer)

    async def _admit(self, life: int, size: int, reply: _Reply) -> None:
        answer: protocol.Answer
        try:
            answer = await self._roster.admit(size, life)
        except OSError as error:
            if self.handing_over:
                return
            answer = protocol.Refusal(f"it cannot store the new ranks: {describe(error)}")
        self._note_size()
        if life in self._answers:
            self._answers[life] = answer
        reply(answer)


class _LeaderOverlay(Overlay):
    def __init__(
        self,
        host: Owner,
        router: Router,
        position: TreePosition,
        transport: Transport | None,
        on_application: Callable[[int, list[Any], _Reply], None],
    ) -> None:
        super().__init__(host, router, position, transport)
        self.membership = self.roster = Roster(TICKS_TO_TIMEOUT, self._evict)
        self._on_application = on_application

    def start(self) -> None:
        # A leader that has failed to start has nothing to say to the nodes, which stay as they are.
        if self._host.modules_loaded:
            super().start()

    def from_child(self, address: bytes, packet: bytes) -> None:
        if not packet or packet[0] != PacketKind.APPLICATION:
            super().from_child(address, packet)
        elif (header := Header.of(packet)) and not self._closed:
            with suppress(OSError):  # What cannot be decoded gets no answer.
                if (fields := loads(body_of(packet))) and isinstance(fields, list):
                    reply = partial(self._answer, address, header.life)
                    self._on_application(header.life, fields, reply)

    def _answer(self, address: bytes, life: int, answer: protocol.Answer) -> None:
        assert self._transport
        self._transport.send_down(address, packet_of(life, protocol.ANSWERS.pack(answer)))

    def _make_way_for_new_link(self, old: Link) -> None:
        """No other process has that rank, so the node has given up on us, and dialled again."""
        self._close_link(old, f"No route to host: rank {old.peer} is connecting again")
        self._forget_child(old, None)
