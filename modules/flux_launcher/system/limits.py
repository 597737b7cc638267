"""The launcher's resource limits, and what has to be changed to give a task its own."""

import errno
import resource
import time
from collections.abc import Callable
from functools import lru_cache, partial

from flux_launcher.seam import Callback, T

_NOFILE = resource.RLIMIT_NOFILE
_FEW_DESCRIPTORS = 1024
_PATIENCE_SECONDS = 30.0
_RETRY_SECONDS = 0.05

#: Pairs of a kind and its soft limit.
Wanted = tuple[tuple[int, int], ...]


def _unsigned(limit: int) -> int:
    """Makes -1, which means that there is no limit, compare as the largest."""
    return limit % (1 << 64)


class ResourceLimits:
    """Tasks inherit our limits, and can be started the quick way when those are the ones they want.

    So ours follow the jobs' where that does us no harm, and our limit on descriptors is raised
    beyond theirs only while we need it.
    """

    def __init__(self) -> None:
        self.in_use = self.endings = 0
        kinds = {number for name, number in vars(resource).items() if name.startswith("RLIMIT_")}
        self._ours = {kind: resource.getrlimit(kind) for kind in kinds}
        self._original = {kind: soft for kind, (soft, _) in self._ours.items()}
        self._resting_nofile = self._original[_NOFILE]
        self.changes = lru_cache(maxsize=8)(self._changes)

    def follow(self, wanted: Wanted) -> None:
        if self.in_use or not self.changes(wanted):
            return
        for kind, (soft, _) in self._differences(wanted):
            if kind == _NOFILE:
                if soft < _FEW_DESCRIPTORS or self._ours[kind][0] != self._resting_nofile:
                    continue
                self._resting_nofile = soft
            elif kind != resource.RLIMIT_CORE and _unsigned(soft) < _unsigned(self._original[kind]):
                continue
            self._set(kind, soft)

    def _changes(self, wanted: Wanted) -> tuple[Callback, ...]:
        return tuple(partial(resource.setrlimit, *each) for each in self._differences(wanted))

    def _differences(self, wanted: Wanted) -> list[tuple[int, tuple[int, int]]]:
        differences = []
        for kind, soft in (self._original | dict(wanted)).items():
            ours, hard = self._ours[kind]
            if (soft := min(soft, hard, key=_unsigned)) != ours:
                differences.append((kind, (soft, hard)))
        return differences

    def with_descriptors(self, open_them: Callable[[], T], may_wait: Callable[[], bool]) -> T:
        """As blocking work, call ``open_them``. Wait for descriptors while tasks keep ending."""
        endings, deadline = -1, 0.0
        while True:
            before = self._ours[_NOFILE]
            try:
                return open_them()
            except OSError as error:
                if error.errno not in (errno.EMFILE, errno.ENFILE) or not may_wait():
                    raise
                if before[0] < before[1]:
                    self._set(_NOFILE, before[1])
                    continue
                if endings != self.endings:
                    endings, deadline = self.endings, time.monotonic() + _PATIENCE_SECONDS
                elif time.monotonic() > deadline:
                    raise
            time.sleep(_RETRY_SECONDS)

    def idle(self) -> None:
        if self._ours[_NOFILE][0] != self._resting_nofile:
            self._set(_NOFILE, self._resting_nofile)

    def _set(self, kind: int, soft: int) -> None:
        resource.setrlimit(kind, limits := (soft, self._ours[kind][1]))
        self._ours[kind] = limits
        self.changes.cache_clear()
