"""A broker that has joined a served instance. It leaves when its time is up, and outlives leaders.

When its way up the tree ends at a leader that is gone, a node keeps its modules and tasks for the
*grace period*. Requests for other ranks fail meanwhile. It reads the contact file again and again,
and dials the leader that it names.

To make a group of them, as a simulator does, with ``read_contact`` standing for the file:

    applicant = Applicant(loop, machine, a_transport_of_its_own, read_contact, size)
    admission = await applicant.apply(seconds)

and then for each broker, from its ``TreePosition`` in a tree of the group alone (ranks from 0):

    position = grafted(position_in_group, admission)
    terms = Terms(admission, allocation="", idle_timeout=0, seconds_left=math.inf)
    node = Node(loop, turn, machine, transport, position, attrs, show_log, terms, read_contact)
    loop.create_task(node.run(any_program))

``node.leave(0)`` is what SIGTERM does, and ``node.move_time_limit`` follows the batch system.
"""

import asyncio
import errno
import math
import syslog
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from flux_broker.broker import Broker
from flux_broker.overlay.link import Link
from flux_broker.overlay.overlay import Overlay, Owner, Transport
from flux_broker.overlay.topology import BrokerAddress, TreePosition
from flux_broker.router import Port, Router
from flux_broker.served.admission import address_in
from flux_broker.services import attributes
from flux_common.errors import describe
from flux_common.formats.config.settings import kill_timeouts
from flux_common.formats.units import parse_fsd
from flux_common.host.contact import Contact
from flux_common.module import Machine, Request, Turn, Worker, event, request
from flux_common.protocol import membership as protocol
from flux_common.protocol.messages import decoded

# A node begins to leave this long before its time is up, and earlier still by its tasks' grace.
_LEAVING_SECONDS = 5.0
# The pause between two readings of the contact file grows, since many nodes share its server.
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 2.0
# A leader whose host has died closes no connection. After this silence we look for a successor.
_SUSPICIOUS_TICKS = 2


class Terms(NamedTuple):
    """On what terms a group has joined."""

    admission: protocol.Admission
    allocation: str = ""
    idle_timeout: float = 0.0
    seconds_left: float = math.inf


def grafted(position: TreePosition, admission: protocol.Admission) -> TreePosition:
    """Turns a position in the group's own tree into one in the instance's."""
    first = admission.first_rank
    above = [address._replace(rank=first + address.rank) for address in position.ancestors]
    # The leader's address is read from the contact file each time that it is needed.
    ancestors = [*above, BrokerAddress(0, "")]
    return TreePosition(first + position.rank, position.topology, ancestors, [], first)


class Node(Broker):
    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        turn: Turn,
        machine: Machine,
        transport: Transport,
        position: TreePosition,
        attrs: dict[str, str],
        show_log: Callable[[str], None],
        terms: Terms,
        read_contact: Callable[[], Contact],
    ) -> None:
        attrs |= {"broker.boot-method": "join", "broker.quorum": "1"}
        self._terms = terms
        self._read_contact = read_contact
        super().__init__(loop, turn, machine, transport, position, attrs, {}, show_log)
        self._began = loop.time()
        self._deadline = self._began + terms.seconds_left
        self._timers: list[asyncio.TimerHandle] = []
        self.hang_up = partial(self.leave, 0)
        self._plan_departure()

    def leave(self, exit_code: int) -> None:
        if self._leaving_code is None:
            self._builtin.spawn(self._stop_if_leaderless())
        super().leave(exit_code)
        self._uplink.report_leaving()

    async def _stop_if_leaderless(self) -> None:
        """Only a leader can let us go in order. Without one, tasks still get their usual grace."""
        while self.exit_code is None:
            await asyncio.sleep(max(kill_timeouts(self.config).kill, 1.0))
            if self._uplink.seeking:
                self.stop(0)

    def move_time_limit(self, seconds_left: float) -> None:
        """On the group's first broker, which alone asks the batch system. It tells the others."""
        first, size, _ = self._terms.admission
        for rank in range(first, first + size):
            self._builtin.send("broker.time-limit", protocol.MoveTimeLimit(seconds_left), rank)

    def greeting(self, last_event: int) -> protocol.Welcome:
        return protocol.Welcome(last_event, attributes.for_nodes(self.attrs), self.config)

    def on_welcome(self, welcome: protocol.Welcome) -> None:
        super().on_welcome(welcome)
        self.size = int(self.attrs["size"])
        self.config.clear()  # In place, since the modules hold this very table.
        self.config.update(welcome.config or {})
        self._plan_departure()

    def _make_overlay(self, transport: Transport | None) -> Overlay:
        self._uplink = _NodeOverlay(
            self, self.router, self._position, transport, self._terms, self._read_contact
        )
        return self._uplink

    @event("overlay.grown")
    def _on_growth(self, payload: Any) -> None:
        self.size = max(self.size, decoded(protocol.Grown, payload).size)
        self.attrs["size"] = str(self.size)

    @event("config.changed")
    def _on_new_config(self, _: Any) -> None:
        self._builtin.later(self._plan_departure)

    @request("broker.leave")
    def _leave_request(self, request: Request) -> None:
        self._leave_because(decoded(protocol.Leave, request.payload).reason)

    @request("broker.time-limit")
    def _time_limit_request(self, request: Request) -> None:
        (seconds_left,) = decoded(protocol.MoveTimeLimit, request.payload)
        self._deadline = self.loop.time() + seconds_left
        self._plan_departure()

    def _leave_because(self, reason: str) -> None:
        if self._leaving_code is None:
            self.log("broker", syslog.LOG_NOTICE, f"leaving, because {reason}")
        self.leave(0)

    def _plan_departure(self) -> None:
        while self._timers:
            self._timers.pop().cancel()
        if self._deadline == math.inf:
            self.attrs["resource.batch-expiration"] = "0"
            self._uplink.report_end(0.0)
            return
        # However short its time is, a node works for half of it.
        needed = kill_timeouts(self.config).kill + _LEAVING_SECONDS
        margin = min(needed, max(self._deadline - self._began, 0) / 2)
        left = self._deadline - self.loop.time()
        self._timers = [
            self._builtin.after(left - margin, partial(self._leave_because, "its time is up")),
            self._builtin.after(left, partial(self.stop, 0)),
        ]
        self.attrs["resource.batch-expiration"] = f"{self.machine.now() + left - margin:.0f}"
        self._uplink.report_end(self.machine.now() + left - margin)

    def _give_up(self) -> None:
        self.stop(1)

    def _cause_of_delay(self) -> str:
        if self._position.place:
            return super()._cause_of_delay()
        return f"rank {self.rank} was not welcomed ({self._uplink.obstacle})"

    async def _see_children_off(self) -> None:
        if self._leaving_code is not None and not self.overlay.shutting_down:
            # A group usually leaves together, and the others need us until they have gone.
            patience = min(
                kill_timeouts(self.config).longest_end, self._deadline - self.loop.time()
            )
            await self._until(lambda: not self.overlay.children, patience)
        await super()._see_children_off()


class _NodeOverlay(Overlay):
    """Its last ancestor is whichever leader the contact file names."""

    def __init__(
        self,
        host: Owner,
        router: Router,
        position: TreePosition,
        transport: Transport | None,
        terms: Terms,
        read_contact: Callable[[], Contact],
    ) -> None:
        super().__init__(host, router, position, transport)
        #: Why we have no leader.
        self.obstacle = "the contact file cannot be read in time"
        self._terms = terms
        self._read_contact = read_contact
        self._ends_at = 0.0
        #: The leader that we are attached to, or are dialling.
        self._contact: Contact | None = None
        #: True from when we turn to the contact file until a leader has welcomed us.
        self.seeking = False
        self._grace_timer: asyncio.TimerHandle | None = None
        #: It exists while the contact file is being watched.
        self._reader: Worker | None = None
        self._pause = _FIRST_PAUSE_SECONDS

    def report_end(self, ends_at: float) -> None:
        if abs(ends_at - self._ends_at) > 0.1:
            self._ends_at = ends_at
            if self.joined:
                self._me = self._me._replace(ends_at=ends_at)
                self._tell_parent(protocol.Joined(self._subtree()))

    def report_leaving(self) -> None:
        if self.joined and not self._me.leaving:
            self._me = self._me._replace(leaving=True)
            self._tell_parent(protocol.Joined(self._subtree()))

    def _describe(self) -> protocol.BrokerInfo:
        (first, size, life), allocation, idle_timeout, _ = self._terms
        return (super()._describe())._replace(
            life=life,
            group=first,
            group_size=size,
            allocation=allocation,
            ends_at=self._ends_at,
            idle_timeout=idle_timeout,
        )

    # Nothing may wait for a leader that is not there.

    def toward(self, rank: int, origin: Port) -> Port:
        if self.seeking and rank not in self._routes.links:
            raise _no_leader()
        return super().toward(rank, origin)

    def upstream(self) -> Port | None:
        if self.seeking:
            raise _no_leader()
        return super().upstream()

    # Losing the leader

    def parent_hung_up(self) -> None:
        super().parent_hung_up()
        self._watch_contact()

    def _tick(self) -> None:
        super()._tick()
        self._watch_contact()

    def _ticks_allowed(self, link: Link) -> float:
        is_dialling = self.seeking and link is self._parent
        return math.inf if is_dialling else super()._ticks_allowed(link)

    def _try_next_ancestor(self) -> None:
        if self._untried_ancestors[0].rank:
            super()._try_next_ancestor()
        else:
            self._untried_ancestors.clear()
            self._seek_leader()

    def _out_of_ancestors(self, sentence: str, may_be_cut_off: bool) -> None:
        if self.shutting_down:
            super()._out_of_ancestors(sentence, may_be_cut_off)
        else:
            self.obstacle = sentence
            self._seek_leader()

    def _on_refusal(self, sentence: str) -> None:
        if self.seeking and self.joined:
            # The user may yet start a leader of the right release, which would adopt our tasks.
            self.obstacle = sentence
            self._host.log("overlay", syslog.LOG_CRIT, sentence)
        else:
            super()._out_of_ancestors(sentence, may_be_cut_off=False)

    def _seek_leader(self) -> None:
        self._parent, self._contact, self.seeking = None, None, True
        if self.joined and not self._grace_timer:
            grace = self._host.attrs["broker.grace"]
            self._grace_timer = self._after(parse_fsd(grace), partial(self._end_grace, grace))
            self._host.log("overlay", syslog.LOG_NOTICE, f"waiting up to {grace} for a leader")
        self._watch_contact()

    def _end_grace(self, grace: str) -> None:
        sentence = f"there has been no leader for {grace}, so the tasks here are killed"
        self.seeking = False
        self.shut_down_children(exit_code=1)
        self._expel(f"{sentence}: {self.obstacle}")

    # Finding the next

    def _doubts_leader(self) -> bool:
        link = self._parent
        if self._closed or self.shutting_down:
            return False
        if not link or link.peer:
            return self.seeking
        is_quiet = link.silent_ticks > _SUSPICIOUS_TICKS
        return self.seeking or is_quiet or bool(link.reconnection_timer)

    def _watch_contact(self) -> None:
        if not self._reader and self._doubts_leader():
            self._reader = self._host.machine.start_worker("contact")
            self._pause = _FIRST_PAUSE_SECONDS
            self._read_again()

    def _read_again(self) -> None:
        assert self._reader
        if self._doubts_leader():
            self._reader.submit(self._read_contact, self._on_contact, self._on_no_contact)
        else:
            self._reader.close()
            self._reader = None

    def _on_contact(self, contact: Contact) -> None:
        if contact != self._contact and self._doubts_leader():
            if self._parent and self._parent.welcomed:
                self._lose(self._parent, "another leader has taken its place", syslog.LOG_INFO)
            elif self._parent:
                self._close_link(self._parent, "No route to host: the leader has changed")
            self._parent, self._contact = None, contact
            self._host.attrs["tbon.parent-endpoint"] = address = contact.overlay_address
            self.obstacle = f"the leader on {contact.host} does not answer at {address}"
            try:
                self._dial(address_in(contact))
            except OSError as error:
                self.obstacle = describe(error)
        self._read_after_pause()

    def _on_no_contact(self, error: Exception) -> None:
        self.obstacle = describe(error)
        self._read_after_pause()

    def _read_after_pause(self) -> None:
        self._after(self._pause, self._read_again)
        self._pause = min(self._pause * 1.3, _LONGEST_PAUSE_SECONDS)

    def _on_welcome(self, link: Link, welcome: protocol.Welcome) -> None:
        self.seeking = False
        if self._grace_timer:
            self._host.log("overlay", syslog.LOG_NOTICE, "there is a leader again")
            self._grace_timer.cancel()
            self._grace_timer = None
        has_waited = not link.welcomed
        super()._on_welcome(link, welcome)
        self._schedule_tick()  # The leader decides on tbon.peer-timeout.
        if has_waited and self._ends_at:
            # The seconds in our hello may be old, since it waits for the parent to answer.
            self._tell_parent(protocol.Joined(self._subtree()))


def _no_leader() -> OSError:
    return OSError(errno.EHOSTUNREACH, "No route to host: the instance has no leader now")
