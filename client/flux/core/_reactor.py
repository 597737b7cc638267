"""A handle's event loop. It runs callbacks while anything is being waited for."""

import heapq
import itertools
import os
import select
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from flux.core import _interrupts
from flux.core._connection import Connection

Callback = Callable[[], None]

_ALWAYS_REPORTED = select.POLLERR | select.POLLHUP | select.POLLNVAL


class Reactor:
    def __init__(self, connection: Connection) -> None:
        #: Whatever keeps ``run`` going, such as a future with a callback.
        self.active: set[object] = set()
        #: For each owner, a descriptor, the poll events to wait for, and the callback for them.
        self.descriptors: dict[object, tuple[int, int, Callable[[int], None]]] = {}
        #: For each owner, what to call in every round of the loop, before and after its wait.
        self.before_wait: dict[object, Callback] = {}
        self.after_wait: dict[object, Callback] = {}
        #: These are called when nothing else is due. While there are any, the loop never waits.
        self.idlers: dict[object, Callback] = {}
        self.running = False
        self._connection = connection
        self._ready: deque[Callback] = deque()
        self._timers: list[tuple[float, int, list[Callback]]] = []
        self._timer_numbers = itertools.count()
        self._stopped = False

    def soon(self, callback: Callback) -> None:
        self._ready.append(callback)

    def after(self, seconds: float, callback: Callback) -> Callback:
        """Returns the function that cancels the timer."""
        holder = [callback]
        heapq.heappush(
            self._timers, (time.monotonic() + seconds, next(self._timer_numbers), holder)
        )
        return holder.clear

    def watch(self, descriptor: int, callback: Callback, events: int = select.POLLIN) -> None:
        self.descriptors[descriptor] = (descriptor, events, lambda _: callback())

    def unwatch(self, descriptor: int) -> None:
        self.descriptors.pop(descriptor, None)

    @contextmanager
    def catching(self, numbers: list[int], callback: Callable[[int], None]) -> Iterator[None]:
        """Turn these signals into callbacks. For the main thread only."""
        reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

        def deliver() -> None:
            for number in os.read(reader, 256):
                if number in numbers:
                    callback(number)

        handlers = {number: signal.signal(number, lambda *_: None) for number in numbers}
        previous = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        self.watch(reader, deliver)
        try:
            yield
        finally:
            self.unwatch(reader)
            signal.set_wakeup_fd(previous)
            for number, handler in handlers.items():
                signal.signal(number, handler)
            os.close(reader)
            os.close(writer)

    def stop(self) -> None:
        self._stopped = True

    def run(self, once: bool = False, block: bool = True) -> None:
        """An exception from a callback ends the run. What was due stays due for the next."""
        self._stopped = False
        was_running, guarded = self.running, _interrupts.guard()
        try:
            self.running = True
            while self.active and not self._stopped:
                self._round(block)
                if once:
                    break
        finally:
            self.running = was_running
            if guarded:
                _interrupts.unguard()
            _interrupts.check()

    def _round(self, block: bool) -> None:
        self._call_all(self.before_wait)
        self._wait(block and not (self._ready or self.idlers or self._stopped))
        self._call_all(self.after_wait)
        if not self._ready:
            self._call_all(self.idlers)
        for _ in range(len(self._ready)):
            if self._ready and not self._stopped:
                self._ready.popleft()()
                _interrupts.check()

    def _call_all(self, callbacks: dict[object, Callback]) -> None:
        for owner in list(callbacks):
            if owner in callbacks:
                callbacks[owner]()

    def _wait(self, block: bool) -> None:
        connection, timers = self._connection, self._timers
        if not self._ready:
            connection.session.check()
        wanted = {} if connection.session.error else {connection.fileno(): connection.events()}
        for descriptor, events, _ in self.descriptors.values():
            wanted[descriptor] = wanted.get(descriptor, 0) | events
        poller = select.poll()
        for descriptor, events in wanted.items():
            poller.register(descriptor, events)
        while timers and not timers[0][2]:
            heapq.heappop(timers)
        seconds = timers[0][0] - time.monotonic() if timers else float("inf")
        occurred = dict(_interrupts.poll(poller, seconds if block and self.active else 0))
        if connection.fileno() in occurred:
            connection.exchange(read=not connection.busy)
        for owner, (descriptor, events, callback) in list(self.descriptors.items()):
            if (
                some := occurred.get(descriptor, 0) & (events | _ALWAYS_REPORTED)
            ) and owner in self.descriptors:
                callback(some)
        now = time.monotonic()
        while timers and timers[0][0] <= now:
            for due in heapq.heappop(timers)[2]:
                due()
