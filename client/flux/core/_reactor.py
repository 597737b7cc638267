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

from flux.core._connection import Connection

Callback = Callable[[], None]


class Reactor:
    def __init__(self, connection: Connection) -> None:
        #: Whatever keeps ``run`` going, such as a future with a callback.
        self.active: set[object] = set()
        self._connection = connection
        self._ready: deque[Callback] = deque()
        self._timers: list[tuple[float, int, list[Callback]]] = []
        self._order = itertools.count()
        self._descriptors: dict[int, tuple[int, Callback]] = {}
        self._stopped = False

    def soon(self, callback: Callback) -> None:
        self._ready.append(callback)

    def after(self, seconds: float, callback: Callback) -> Callback:
        """Returns the function that cancels the timer."""
        holder = [callback]
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), holder))
        return holder.clear

    def watch(self, descriptor: int, callback: Callback, events: int = select.POLLIN) -> None:
        self._descriptors[descriptor] = (events, callback)

    def unwatch(self, descriptor: int) -> None:
        self._descriptors.pop(descriptor, None)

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

    def run(self) -> None:
        self._stopped = False
        while self.active and not self._stopped:
            self._wait()
            for _ in range(len(self._ready)):
                if not self._stopped:
                    self._ready.popleft()()

    def _wait(self) -> None:
        connection, timers = self._connection, self._timers
        poller = select.poll()
        for descriptor, (events, _) in self._descriptors.items():
            poller.register(descriptor, events)
        if not self._ready:
            connection.session.check()
        if not connection.session.error:
            poller.register(connection.fileno(), select.POLLIN)
        seconds = 0.0 if self._ready else timers[0][0] - time.monotonic() if timers else 86400
        for descriptor, _ in poller.poll(min(max(seconds, 0), 86400) * 1000):
            if descriptor in self._descriptors:
                self._descriptors[descriptor][1]()
            elif descriptor == connection.fileno() and not connection.session.error:
                connection.read(0)
        while timers and timers[0][0] <= time.monotonic():
            for callback in heapq.heappop(timers)[2]:
                callback()
