"""Rank 0's channel to one node's launcher: once and in order, end to end, across broken paths.

Rank 0 opens the stream ``job-exec.attach {session, count, received, again}`` to the node, and
sends it ``job-exec.orders [session, number, ack, orders]``. The stream's items are ``[number, ack,
reports]``. Number zero carries only the ack, and is the first item. Each side keeps what it sent
until it is acknowledged. When the path to the node changes, rank 0 attaches again and both sides
repeat what they hold; ``count`` tells the latest attach from one that came late by an old path.
It does so too after a crowded link has ended the stream. Any other end of it means that the
launcher and its tasks are gone.

Only ``_WINDOW`` bytes of orders are sent ahead of the acknowledgements. A large batch asks for an
answer, so that a crowded link can refuse it, and not grow until its broker is lost. It is then
repeated a little later, with all that followed it.

No order leaves before the node has answered once, which is what ``again`` says. So a node that
does not know the session can tell whether an earlier life of its own may have obeyed some.

The event ``job-exec.abandon {sessions}`` ends launchers that rank 0 will not wait for. Unlike an
order, it reaches a node that is out of touch now and comes back after the channel has gone.
"""

import asyncio
import errno
from collections import deque
from collections.abc import Callable
from typing import Any

from flux_common.errors import describe
from flux_common.module import Module
from flux_common.protocol.sequence import Sequence
from flux_common.protocol.wire import dumps, loads

_ENVIRONMENT_SLOTS = 16
_WINDOW = 1 << 20
_BATCH_BYTES = _WINDOW // 4
# More than the orders of a short job with a usual environment.
_LARGE_BATCH = 16 << 10
# How long to leave a link that had no room for orders or reports.
_CROWDED_SECONDS = 0.5


class Channel:
    def __init__(
        self,
        module: Module,
        rank: int,
        on_reports: Callable[[int, list[list[Any]]], None],
        on_failure: Callable[[int, str], None],
    ) -> None:
        self._module = module
        self._rank = rank
        self._on_reports = on_reports
        self._on_failure = on_failure
        self.session = module.host.machine.token()
        self._attaches = 0
        self._answered = False
        self._sequence: Sequence[bytes] = Sequence()
        self._orders: deque[bytes] = deque()
        self._tag = 0
        self._retry: asyncio.TimerHandle | None = None
        self._repeat: asyncio.TimerHandle | None = None
        #: The environments that the launcher has, the least recently used first.
        self._slots: dict[str, int] = {}
        self.attach()

    def attach(self) -> None:
        self.close()
        self._attaches += 1
        greeting = {
            "session": self.session,
            "count": self._attaches,
            "received": self._sequence.received,
            "again": self._answered,
        }
        self._tag = self._module.call(
            "job-exec.attach", greeting, self._on_item, self._on_end, self._rank, streaming=True
        )
        self._send_held()

    def close(self) -> None:
        if self._retry:
            self._retry.cancel()
        self._module.cancel(self._tag)
        self._tag = 0

    def order(self, *order: Any) -> None:
        self._orders.append(dumps(order))
        self._module.later(self._flush)

    def environment_slot(self, text: str) -> int:
        """Where the launcher has this environment, which is sent first if it lacks it."""
        slot = self._slots.pop(text, None)
        if slot is None:
            full = len(self._slots) == _ENVIRONMENT_SLOTS
            slot = self._slots.pop(next(iter(self._slots))) if full else len(self._slots)
            self.order("environment", slot, text)
        self._slots[text] = slot
        return slot

    def _flush(self) -> None:
        while self._orders and self._sequence.held_bytes < _WINDOW:
            orders, size = [], 0
            while self._orders and size < _BATCH_BYTES:
                orders.append(self._orders.popleft())
                size += len(orders[-1])
            # A CBOR array of indefinite length, made of items that are encoded already.
            batch = b"".join([b"\x9f", *orders, b"\xff"])
            self._send(self._sequence.number(batch, size), batch)
        if self._sequence.ack_due:
            self._send(0, b"")

    def _send_held(self) -> None:
        for number, orders in self._sequence.held():
            self._send(number, orders)

    def _send(self, number: int, orders: bytes) -> None:
        if not (self._tag and self._answered) or (number and self._repeat):
            return
        payload = (self.session, number, self._sequence.acknowledge(), orders)
        if len(orders) < _LARGE_BATCH:
            self._module.send("job-exec.orders", payload, self._rank)
        else:
            self._module.call("job-exec.orders", payload, lambda _: None, self._refused, self._rank)

    def _refused(self, error: OSError) -> None:
        # Any other error ends the stream too, and is dealt with there.
        if error.errno == errno.ENOBUFS and not self._repeat:
            self._repeat = self._module.after(_CROWDED_SECONDS, self._repeat_held)

    def _repeat_held(self) -> None:
        self._repeat = None
        self._send_held()

    def _on_item(self, item: tuple[int, int, bytes]) -> None:
        number, ack, reports = item
        self._sequence.release(ack)
        if self._orders:
            self._module.later(self._flush)
        if not self._answered:
            self._answered = True
            self._send_held()
        if self._sequence.accept(number, len(reports)):
            if self._sequence.ack_due:
                self._module.later(self._flush)
            self._on_reports(self._rank, loads(reports))

    def _on_end(self, error: OSError) -> None:
        self._tag = 0
        # With no path, rank 0 will soon report the node either up again or lost.
        if error.errno == errno.EHOSTUNREACH:
            return
        if error.errno == errno.ENOBUFS:
            self._retry = self._module.after(_CROWDED_SECONDS, self.attach)
        else:
            self._on_failure(self._rank, describe(error))
