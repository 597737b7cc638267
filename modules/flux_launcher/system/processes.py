"""The launcher's child processes: who hears of their exits, and which were left behind."""

import ctypes
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from flux_common.host.leftovers import adopt_orphans

#: Gets the wait status, the CPU seconds and the peak bytes.
OnExit = Callable[[int, float, int], None]

_PF_FORKNOEXEC = 0x40
_OUR_PROGRAM = os.readlink("/proc/self/exe")
_MAX_UNCLAIMED = 4096
_LISTING_BYTES = 2048
# The usual answer of these calls is "none", which the os module makes a costly exception of.
_libc = ctypes.PyDLL(None)


class Children:
    def __init__(self) -> None:
        # Orphaned descendants of tasks become ours, so that none outlives the instance.
        adopt_orphans()
        #: When each of them was first seen.
        self._orphans: dict[int, float] = {}
        self._listing: int | None = None
        with suppress(OSError):
            # Linux gives orphans to the first thread.
            self._listing = os.open(f"/proc/self/task/{os.getpid()}/children", os.O_RDONLY)
        #: Counts exits, to tell one that came after a spawn from an older one with that pid.
        self.exits = 0
        self._claims: dict[int, OnExit] = {}
        self._unclaimed: dict[int, tuple[int, int, float, int]] = {}
        self._status = (ctypes.c_int * 1)()
        self._usage = (ctypes.c_long * 32)()

    def claim(self, pid: int, exits_before: int, on_exit: OnExit) -> None:
        """A task can exit before the thread that started it has told the loop its pid."""
        early = self._unclaimed.pop(pid, None)
        if early and early[0] > exits_before:
            on_exit(*early[1:])
        else:
            self._claims[pid] = on_exit

    def reap(self) -> None:
        while (pid := _libc.wait4(-1, self._status, os.WNOHANG, self._usage)) > 0:
            # struct rusage begins with two times in seconds and microseconds, and then KiB.
            user, user_micro, system, system_micro, peak = self._usage[:5]
            end = self._status[0], user + system + (user_micro + system_micro) / 1e6, peak << 10
            self.exits += 1
            self._orphans.pop(pid, None)
            if on_exit := self._claims.pop(pid, None):
                on_exit(*end)
                continue
            self._unclaimed[pid] = (self.exits, *end)
            if len(self._unclaimed) > _MAX_UNCLAIMED:
                del self._unclaimed[next(iter(self._unclaimed))]

    def may_have_orphans(self, since: float) -> bool:
        """Whether anything may live on of tasks that were started since then, and have exited."""
        if self._listing is None:
            return True
        listed = more = os.pread(self._listing, _LISTING_BYTES, 0)
        while len(more) == _LISTING_BYTES:
            listed += (more := os.pread(self._listing, _LISTING_BYTES, len(listed)))
        if not (orphans := set(map(int, listed.split())).difference(self._claims)):
            return False
        now = time.monotonic()
        return max([self._orphans.setdefault(pid, now) for pid in orphans]) >= since


def signal_group(leader: int, leader_reaped: bool, number: int = signal.SIGKILL) -> None:
    """Signal a task and all that it started.

    Linux does not reuse a pid while a group of that number has members. So if our leader has been
    reaped and the pid exists again, our group is gone and the number is someone else's.
    """
    if not leader_reaped:
        # A task may have moved to another group, as a nested broker's shell does.
        if _libc.getpgid(leader) != leader:
            _libc.kill(leader, number)
    elif _libc.getpgid(leader) >= 0:
        return
    _libc.kill(-leader, number)


def kill_before_exec(thread: int) -> None:
    """Kill the child that a thread is spawning, if that has not yet become the program."""
    try:
        with open(f"/proc/self/task/{thread}/children") as listed:
            newest = listed.read().split()[-1]
        with open(f"/proc/{newest}/stat", "rb") as stat:
            flags = int(stat.read().rpartition(b")")[2].split()[6])
        if flags & _PF_FORKNOEXEC and os.readlink(f"/proc/{newest}/exe") == _OUR_PROGRAM:
            os.kill(int(newest), signal.SIGKILL)
    except (OSError, IndexError):
        pass  # Then it is killed when the spawn returns.
