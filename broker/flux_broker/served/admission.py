"""How a group gets its ranks, before any of its brokers exists.

The application goes to the socket on which the leader listens for its children. It is sent again
until it is answered, and a random number in its header lets the leader know it again.
"""

import asyncio
import errno
from collections.abc import Callable
from contextlib import suppress

from flux_broker.overlay.link import Header, PacketKind, body_of
from flux_broker.overlay.overlay import Transport
from flux_broker.overlay.topology import BrokerAddress
from flux_common.errors import describe
from flux_common.host.contact import Contact
from flux_common.module import Machine
from flux_common.protocol import membership as protocol
from flux_common.protocol.wire import dumps, loads

_ASK_AGAIN_SECONDS = 1.0


def address_in(contact: Contact) -> BrokerAddress:
    return BrokerAddress(0, contact.overlay_address, contact.public_key)


def packet_of(life: int, fields: tuple[object, ...]) -> bytes:
    return Header(PacketKind.APPLICATION, 0, life).pack() + dumps(fields)


class Applicant:
    """Asks for ``size`` ranks. It needs a transport of its own, which the caller closes.

    ``read_contact`` may block, and raises ``OSError`` while there is no leader.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        machine: Machine,
        transport: Transport,
        read_contact: Callable[[], Contact],
        size: int,
    ) -> None:
        #: The leader that is being asked, or that has answered.
        self.contact: Contact | None = None
        #: Why there has been no answer yet.
        self.obstacle = "its contact file cannot be read in time"
        self._loop = loop
        self._machine = machine
        self._transport = transport
        self._read_contact = read_contact
        self._life = machine.token()
        self._application = packet_of(self._life, protocol.Application(protocol.VERSION, size))
        self._answer: asyncio.Future[protocol.Answer] = loop.create_future()

    async def apply(self, seconds: float) -> protocol.Admission:
        """Raises ``OSError`` if the leader refuses, or if none answers within ``seconds``."""
        self._transport.start(self)
        deadline = self._loop.time() + seconds
        worker = self._machine.start_worker("contact")
        while not self._answer.done() and (left := deadline - self._loop.time()) > 0:
            worker.submit(self._read_contact, self._ask, self._note_obstacle)
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(asyncio.shield(self._answer), min(left, _ASK_AGAIN_SECONDS))
        worker.close()
        if not self._answer.done():
            self._answer.cancel()
            raise OSError(errno.ETIMEDOUT, f"gave up after {seconds:g}s: {self.obstacle}")
        if isinstance(answer := self._answer.result(), protocol.Refusal):
            raise OSError(errno.EACCES, f"the leader has refused this node: {answer.reason}")
        return answer

    def settle(self, answer: protocol.Answer) -> None:
        if not self._answer.done():
            self._answer.set_result(answer)

    def _ask(self, contact: Contact) -> None:
        if self._answer.done():
            return
        if contact != self.contact:
            try:
                self._transport.connect(address_in(contact))
            except OSError as error:
                self.contact = None
                return self._note_obstacle(error)
        self.contact = contact
        self.obstacle = f"the leader on {contact.host} does not answer at {contact.overlay_address}"
        self._transport.send_up(self._application)

    def _note_obstacle(self, error: Exception) -> None:
        self.obstacle = describe(error)

    # From the transport

    def from_parent(self, packet: bytes) -> None:
        header = Header.of(packet)
        if header and (header.kind, header.life) == (PacketKind.APPLICATION, self._life):
            self.settle(protocol.ANSWERS.unpack(loads(body_of(packet))))

    def from_child(self, address: bytes, packet: bytes) -> None:
        """An applicant does not listen."""

    def parent_hung_up(self) -> None:
        """The transport connects again, and the application is repeated."""

    def child_hung_up(self) -> None:
        """An applicant has no children."""
