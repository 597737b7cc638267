"""The launcher's resource limits, and what has to be changed to give a task its own."""

import errno
import resource
import threading
from collections.abc import Callable
from functools import lru_cache, partial
from typing import TypeVar

T = TypeVar("T")

_NOFILE = resource.RLIMIT_NOFILE
_PATIENCE_SECONDS = 30.0


class ResourceLimits:
    """Our limit on descriptors is raised only while we need it.

    Tasks inherit our limits, and can be started the quick way when those are the ones they want.
    """

    def __init__(self) -> None:
        kinds = {number for name, number in vars(resource).items() if name.startswith("RLIMIT_")}
        self._ours = {kind: resource.getrlimit(kind) for kind in kinds}
        self._original_nofile = self._ours[_NOFILE]
        self._freed = threading.Condition()
        self._waiting = 0
        self.changes = lru_cache(maxsize=8)(self._changes)

    def _changes(self, wanted: tuple[tuple[int, int], ...]) -> tuple[Callable[[], None], ...]:
        changes = []
        for kind, soft in {_NOFILE: self._original_nofile[0], **dict(wanted)}.items():
            ours, hard = self._ours[kind]
            if hard != resource.RLIM_INFINITY and not 0 <= soft <= hard:
                soft = hard
            if soft != ours:
                changes.append(partial(resource.setrlimit, kind, (soft, hard)))
        return tuple(changes)

    def with_descriptors(self, open_them: Callable[[], T], may_wait: Callable[[], bool]) -> T:
        """On a thread: call ``open_them``, waiting for descriptors while tasks keep ending."""
        while True:
            before = self._ours[_NOFILE]
            try:
                return open_them()
            except OSError as error:
                if error.errno not in (errno.EMFILE, errno.ENFILE) or not may_wait():
                    raise
                if before[0] < before[1]:
                    self._set_nofile((before[1], before[1]))
                elif not self._wait_for_descriptors():
                    raise

    def descriptors_freed(self) -> None:
        if self._waiting:
            with self._freed:
                self._freed.notify_all()

    def idle(self) -> None:
        if self._ours[_NOFILE] != self._original_nofile:
            self._set_nofile(self._original_nofile)

    def _set_nofile(self, limit: tuple[int, int]) -> None:
        self._ours[_NOFILE] = limit
        self.changes.cache_clear()
        resource.setrlimit(_NOFILE, limit)

    def _wait_for_descriptors(self) -> bool:
        with self._freed:
            self._waiting += 1
            freed = self._freed.wait(_PATIENCE_SECONDS)
            self._waiting -= 1
        return freed
