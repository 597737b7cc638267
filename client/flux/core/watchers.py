"""Watchers call back from a handle's reactor, which runs as long as any is started.

Each is made by the handle's method ``*_watcher_create``, and does nothing before ``start``.
"""

import os
import select
import signal
import time
from collections.abc import Callable
from fnmatch import fnmatchcase
from operator import attrgetter
from typing import Any, Generic, TypeVar

from flux.core._handle_type import Handle
from flux.message import Message
from flux_common import constants

W = TypeVar("W", bound="Watcher")
Callback = Callable[..., object]

_POLL_EVENTS = {
    constants.FLUX_POLLIN: select.POLLIN | select.POLLHUP,
    constants.FLUX_POLLOUT: select.POLLOUT,
    constants.FLUX_POLLERR: select.POLLERR | select.POLLNVAL,
}


class Watcher(Generic[Handle]):
    """A watcher is also a context manager, which starts and stops it."""

    def __init__(self, flux_handle: Handle, callback: Callback | None, args: Any = None) -> None:
        self.flux_handle = flux_handle
        self.callback = callback
        self.args = args
        self._reactor = flux_handle._reactor
        self._started = False
        self._referenced = True

    def start(self: W) -> W:
        if not self._started:
            self._register()
            self._started = True
            self._update_active()
        return self

    def stop(self: W) -> W:
        if self._started:
            self._started = False
            self._unregister()
            self._update_active()
        return self

    def destroy(self) -> None:
        self.stop()

    def unref(self: W) -> W:
        """Let the reactor end although this watcher is started."""
        self._referenced = False
        self._update_active()
        return self

    def ref(self: W) -> W:
        self._referenced = True
        self._update_active()
        return self

    def __enter__(self: W) -> W:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _update_active(self) -> None:
        active = self._reactor.active
        (active.add if self._started and self._referenced else active.discard)(self)

    def _call(self, *details: Any) -> None:
        if self.callback:
            self.callback(self.flux_handle, self, *details, self.args)

    def _register(self) -> None:
        raise NotImplementedError

    def _unregister(self) -> None:
        raise NotImplementedError


class TimerWatcher(Watcher[Handle]):
    """Calls ``callback(handle, watcher, 0, args)`` after some seconds, then every ``repeat``."""

    def __init__(
        self,
        flux_handle: Handle,
        after: float,
        callback: Callback,
        repeat: float = 0,
        args: Any = None,
    ) -> None:
        if not (after >= 0 and repeat >= 0):
            raise ValueError("a timer cannot be set to a negative time")
        super().__init__(flux_handle, callback, args)
        self.after = after
        self.repeat = repeat

    def reset(self, after: float | None = None, repeat: float | None = None) -> None:
        """Change the times. A timer that is started counts from now."""
        self.after = self.after if after is None else after
        self.repeat = self.repeat if repeat is None else repeat
        if self._started:
            self.stop().start()

    def _register(self) -> None:
        self._due = time.monotonic() + self.after
        self._cancel = self._reactor.after(self.after, self._fire)

    def _unregister(self) -> None:
        self._cancel()

    def _fire(self) -> None:
        if self.repeat:
            now = time.monotonic()
            self._due = max(self._due + self.repeat, now)
            self._cancel = self._reactor.after(self._due - now, self._fire)
        else:
            self.stop()
        self._call(0)


class FDWatcher(Watcher[Handle]):
    """Calls ``callback(handle, watcher, fd, events, args)`` while a descriptor is ready."""

    def __init__(
        self, flux_handle: Handle, fd_int: int, events: int, callback: Callback, args: Any = None
    ) -> None:
        super().__init__(flux_handle, callback, args)
        self.fd_int = fd_int
        self.events = events

    def _register(self) -> None:
        wanted = sum(theirs for ours, theirs in _POLL_EVENTS.items() if ours & self.events)
        self._reactor.descriptors[self] = (self.fd_int, wanted, self._fire)

    def _unregister(self) -> None:
        del self._reactor.descriptors[self]

    def _fire(self, occurred: int) -> None:
        self._call(
            self.fd_int, sum(ours for ours, theirs in _POLL_EVENTS.items() if theirs & occurred)
        )


class SignalWatcher(Watcher[Handle]):
    """Calls ``callback(handle, watcher, signum, args)``. For the main thread only."""

    def __init__(
        self, flux_handle: Handle, signal_int: int, callback: Callback, args: Any = None
    ) -> None:
        super().__init__(flux_handle, callback, args)
        self.signal_int = signal.Signals(signal_int).value

    def _register(self) -> None:
        self._previous = signal.signal(self.signal_int, signal.getsignal(self.signal_int))
        self._wakeup = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK | os.EFD_SEMAPHORE)
        signal.signal(self.signal_int, lambda *_: os.eventfd_write(self._wakeup, 1))
        self._reactor.descriptors[self] = (self._wakeup, select.POLLIN, self._fire)

    def _unregister(self) -> None:
        signal.signal(self.signal_int, self._previous)
        del self._reactor.descriptors[self]
        os.close(self._wakeup)

    def _fire(self, _: int) -> None:
        os.eventfd_read(self._wakeup)
        self._call(self.signal_int)


class _RoundWatcher(Watcher[Handle]):
    #: Picks the reactor's table of callbacks that this kind of watcher goes in.
    _table: "attrgetter[dict[object, Callback]]"

    def _register(self) -> None:
        self._table(self._reactor)[self] = lambda: self._call(0)

    def _unregister(self) -> None:
        del self._table(self._reactor)[self]


class PrepareWatcher(_RoundWatcher[Handle]):
    """Calls ``callback(handle, watcher, 0, args)`` before each wait of the reactor."""

    _table = attrgetter("before_wait")


class CheckWatcher(_RoundWatcher[Handle]):
    """Calls ``callback(handle, watcher, 0, args)`` after each wait of the reactor."""

    _table = attrgetter("after_wait")


class IdleWatcher(_RoundWatcher[Handle]):
    """Keeps the reactor from waiting, and calls back when it has nothing else to do."""

    _table = attrgetter("idlers")

    def __init__(
        self, flux_handle: Handle, callback: Callback | None = None, args: Any = None
    ) -> None:
        super().__init__(flux_handle, callback, args)


class MessageWatcher(Watcher[Handle]):
    """Calls ``callback(handle, watcher, message, args)`` for events or requests.

    A request whose callback raises is answered with the error, and the reactor raises it too.
    """

    def __init__(
        self,
        flux_handle: Handle,
        type_mask: int,
        callback: Callback,
        topic_glob: str | bytes | None = "*",
        args: Any = None,
    ) -> None:
        super().__init__(flux_handle, callback, args)
        self.type_mask = type_mask
        self.topic_glob = os.fsdecode(topic_glob or "*")

    def matches(self, message: Message) -> bool:
        return bool(message.type & self.type_mask) and fnmatchcase(message.topic, self.topic_glob)

    def deliver(self, message: Message) -> None:
        if self._started:
            self._call(message)

    def _register(self) -> None:
        self.flux_handle._mailbox.watchers.append(self)
        self.flux_handle._mailbox.schedule()

    def _unregister(self) -> None:
        self.flux_handle._mailbox.watchers.remove(self)
