"""The launcher's event loop, and its threads for whatever may block."""

import os
import queue
import select
import signal
import threading
from collections import deque
from collections.abc import Callable
from functools import partial

Callback = Callable[[], object]

_MAX_IDLE_THREADS = 16


class Loop:
    def __init__(self, on_child: Callback) -> None:
        self._on_child = on_child
        self._epoll = select.epoll()
        self._callbacks: dict[int, Callback] = {}
        self._posted: deque[Callback] = deque()
        self._awake = False
        self._idle: list[queue.SimpleQueue[Callback]] = []
        self._wake_reader, self._wake_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.watch(self._wake_reader, self._woken)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wake_writer, warn_on_full_buffer=False)

    def watch(self, descriptor: int, callback: Callback, events: int = select.EPOLLIN) -> None:
        self._epoll.register(descriptor, events)
        self._callbacks[descriptor] = callback

    def unwatch(self, descriptor: int) -> None:
        # Closing is not enough: a child between fork and exec holds the descriptor too.
        if self._callbacks.pop(descriptor, None):
            self._epoll.unregister(descriptor)

    def post(self, callback: Callback) -> None:
        """From any thread: run ``callback`` on the loop."""
        self._posted.append(callback)
        if not self._awake:
            self._awake = True
            os.write(self._wake_writer, b"\0")

    def in_thread(self, work: Callback) -> None:
        """Never queues behind other work, which may be stuck for good on a hung file system."""
        if self._idle:
            self._idle.pop().put(work)
        else:
            threading.Thread(target=partial(self._serve, work), daemon=True).start()

    def turn(self) -> None:
        callbacks = self._callbacks
        # Looked up first: a callback may close a descriptor, whose number another then gets.
        for descriptor, callback in [(d, callbacks[d]) for d, _ in self._epoll.poll()]:
            if callbacks.get(descriptor) is callback:
                callback()

    def _woken(self) -> None:
        reasons = os.read(self._wake_reader, 65536)
        self._awake = False
        while self._posted:
            self._posted.popleft()()
        if signal.SIGCHLD in reasons:
            self._on_child()

    def _serve(self, work: Callback) -> None:
        inbox: queue.SimpleQueue[Callback] = queue.SimpleQueue()
        while True:
            work()
            if len(self._idle) >= _MAX_IDLE_THREADS:
                return
            self._idle.append(inbox)
            work = inbox.get()
