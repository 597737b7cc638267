"""``flux join``: runs a node as this process, alone or as one of a parallel launcher's copies.

The first copy applies for the whole group's ranks, and finds out how long the group has. It tells
the others while they meet as the brokers of ``flux start`` do.
"""

import asyncio
import errno
import ipaddress
import math
import os
import socket
import sys
import syslog
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from flux_broker.boot import bootstrap, nesting, parallel_launchers
from flux_broker.boot.certificate import Keys
from flux_broker.boot.parallel_launchers import CalledOff, Exchange
from flux_broker.broker import Broker
from flux_broker.overlay.topology import Topology, TreePosition
from flux_broker.overlay.zmq_transport import ZmqTransport
from flux_broker.served import job_limit
from flux_broker.served.admission import Applicant
from flux_broker.served.node import Node, Terms, grafted
from flux_broker.services.local_socket import Listener
from flux_broker.start import BrokerArguments, set_up
from flux_broker.system import signals
from flux_broker.system.machine import RealMachine, call_from_thread
from flux_broker.system.process import BrokerProcess, BrokerSetup, call_off, run_broker
from flux_broker.system.rundir import make_room_for_socket
from flux_common.formats.units import parse_fsd
from flux_common.host import time_limit
from flux_common.host.contact import Contact, join_secret, read_contact
from flux_common.module import Machine, Turn
from flux_common.protocol.membership import Admission, Refusal

# A node that has had no answer for this long says that it is waiting.
_QUIET_SECONDS = 3.0
# The other copies wait this much longer than the first, which knows what the trouble is.
_FIRST_COPY_SECONDS = 10.0


@dataclass(frozen=True)
class JoinOptions:
    #: Absolute.
    directory: str
    time_limit: float = math.inf
    idle_timeout: float = 0.0
    allocation: str = ""


def join(options: JoinOptions, settings: list[str], verbose: bool) -> int:
    """Run until this node has left, and return its exit code. See ``flux_broker.start.start``."""
    os.environ.pop("FLUX_CONF_DIR", None)  # The configuration comes from the leader.
    levels = [f"log-{place}-level={syslog.LOG_NOTICE}" for place in ("stderr", "forward")]
    try:
        setup = set_up(
            BrokerArguments(settings=[*levels, *settings, "broker.rc2_none"], verbose=verbose)
        )
    except (OSError, ValueError):
        with suppress(OSError):
            call_off(parallel_launchers.find())
        raise
    signals.block()  # PMIx starts threads, which inherit the mask.
    alone = setup.attrs.get("broker.boot-method") == "single"
    exchange = None if alone else parallel_launchers.find()
    return run_broker(setup, exchange, partial(_NodeProcess, options=options))


def _reachable_contact(directory: str) -> Contact:
    contact = read_contact(directory)
    with suppress(ValueError):
        address = ipaddress.ip_address(urlsplit(contact.overlay_address).hostname or "")
        if address.is_loopback and contact.host != socket.gethostname():
            problem = f"the leader on {contact.host} listens only on that host's loopback"
            raise OSError(errno.EADDRNOTAVAIL, f"{problem}: see flux serve -Stbon.interface-hint")
    return contact


class _NodeProcess(BrokerProcess):
    _node: Node
    _admission: Admission
    #: When the group's time is up, as its first copy knew it when they met.
    _first_end: float

    def __init__(self, setup: BrokerSetup, cleanup: ExitStack, options: JoinOptions) -> None:
        super().__init__(setup, cleanup)
        self._options = options
        self._read_contact = partial(_reachable_contact, options.directory)
        self._environment = dict(os.environ)
        poll = self._attrs.get("resource.batch-poll", str(time_limit.POLL_SECONDS))
        self._poll_seconds = max(parse_fsd(poll), 1.0)
        #: When time is up, by the monotonic clock, according to each who has a say.
        self._ends = {"user": time.monotonic() + options.time_limit}
        self._network = ZmqTransport(self._loop, self._attrs, self._log)
        cleanup.callback(self._network.close)

    # Getting in

    def _bootstrap(self, exchange: Exchange | None) -> TreePosition:
        attrs = self._attrs
        attrs["broker.boot-method"] = "join"
        if exchange:
            prepare = partial(self._prepare_copy, exchange.rank, exchange.size)
            meet = partial(
                bootstrap.from_launcher, exchange, attrs, self._network, prepare, self._hear
            )
            position = self._wait_for_copies(meet, exchange, "flux join", _FIRST_COPY_SECONDS)
        else:
            position = self._wait_for(self._prepare_alone)
        position = grafted(position, self._admission)
        make_room_for_socket(self._socket_path(position.rank))
        return position

    def _prepare_alone(self) -> TreePosition:
        self._hear(self._prepare_copy(0, 1))
        return TreePosition(0, Topology([0]), [], [])

    def _prepare_copy(self, place: int, size: int) -> tuple[Admission, float] | None:
        """This runs on a thread. The first copy returns what all of them ``_hear``."""
        # With no contact a user is told at once. An allocation has queued for too long to give up,
        # when the leader may only be between two releases.
        if not (place or self._options.allocation or time_limit.under_batch_system()):
            self._read_contact()
        self._network.keys = Keys(*(key.decode() for key in join_secret(self._options.directory)))
        self._open_log_file()
        if place:
            return None
        self._note_limit("batch", time_limit.seconds_left(self._environment))
        self._note_limit("flux", job_limit.seconds_left(self._environment))
        admission = asyncio.run_coroutine_threadsafe(self._apply(size), self._loop).result()
        return admission, self._seconds_left()

    async def _apply(self, size: int) -> Admission:
        loop, directory = self._loop, self._options.directory
        with closing(ZmqTransport(loop, self._attrs, self._log)) as transport:
            transport.keys = self._network.keys
            machine = RealMachine(loop, Turn(loop))
            applicant = Applicant(loop, machine, transport, self._read_contact, size)
            refusal = Refusal(f"the secret in {directory} is not the leader's")
            transport.on_refused = partial(applicant.settle, refusal)
            notice = loop.call_later(
                _QUIET_SECONDS,
                lambda: print(f"flux-join: waiting: {applicant.obstacle}", file=sys.stderr),
            )
            try:
                patience = parse_fsd(self._attrs["broker.quorum-timeout"])
                return await applicant.apply(round(min(patience, self._seconds_left()), 1))
            finally:
                notice.cancel()

    def _hear(self, news: Any) -> None:
        admission, seconds_left = news
        self._admission = Admission(*admission)
        self._first_end = time.monotonic() + seconds_left

    def _enter_surroundings(self, position: TreePosition) -> None:
        # Our jobs belong to the leader's instance, and not to one that we may be a job of.
        os.environ.pop("FLUX_URI", None)
        nesting.enter(self._attrs, position.rank)

    def _make_broker(
        self, turn: Turn, machine: Machine, position: TreePosition, show_log: Callable[[str], None]
    ) -> Broker:
        options, left = self._options, self._first_end - time.monotonic()
        terms = Terms(self._admission, options.allocation, options.idle_timeout, left)
        surroundings = self._loop, turn, machine, self._network
        self._node = Node(*surroundings, position, self._attrs, show_log, terms, self._read_contact)
        return self._node

    # The time limit

    def _on_ready(self, listener: Listener) -> None:
        super()._on_ready(listener)
        if self._node.rank != self._admission.first_rank:
            return
        if time_limit.under_batch_system(self._environment) and self._poll_seconds < math.inf:
            ask = partial(time_limit.ask_batch_system, self._environment)
            known = self._ends.get("batch", math.inf) - time.monotonic()
            self._follow("batch", partial(time_limit.follow, ask, known, period=self._poll_seconds))
        if "flux" in self._ends:
            self._follow("flux", partial(job_limit.follow, self._environment))

    def _follow(self, source: str, follow: Callable[[Callable[[float], None]], None]) -> None:
        on_change = partial(call_from_thread, self._loop, self._on_new_limit, source)
        threading.Thread(target=follow, args=[on_change], name=source, daemon=True).start()

    def _on_new_limit(self, source: str, seconds_left: float) -> None:
        self._note_limit(source, seconds_left)
        self._node.move_time_limit(self._seconds_left())

    def _note_limit(self, source: str, seconds_left: float | None) -> None:
        if seconds_left is not None:
            self._ends[source] = time.monotonic() + seconds_left

    def _seconds_left(self) -> float:
        return max(min(self._ends.values()) - time.monotonic(), 0.0)

    # Leaving

    def _on_signal(self, number: int, from_keyboard: bool) -> None:
        if number not in signals.ENDING:
            pass
        elif self._broker:
            self._broker.leave(0)
        elif self._bootstrapped.done():
            self._loop.call_soon(self._on_signal, number, from_keyboard)
        else:
            self._end_bootstrap(CalledOff(0))

    def _hang_up(self) -> None:
        self._node.leave(0)
