"""The launcher's child processes: who hears of their exits, and how they are all ended."""

import ctypes
import os
import signal
from collections.abc import Callable
from resource import struct_rusage

OnExit = Callable[[int, struct_rusage], None]

_PR_SET_CHILD_SUBREAPER = 36
_MAX_UNCLAIMED = 4096
_KILL_WAIT_SECONDS = 3.0


class Children:
    def __init__(self) -> None:
        # Orphaned descendants of tasks become ours, so that none outlives the instance.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        #: Counts exits, to tell one that came after a spawn from an older one with that pid.
        self.exits = 0
        self._claims: dict[int, OnExit] = {}
        self._unclaimed: dict[int, tuple[int, int, struct_rusage]] = {}

    def claim(self, pid: int, exits_before: int, on_exit: OnExit) -> None:
        """A task can exit before the thread that started it has told the loop its pid."""
        early = self._unclaimed.pop(pid, None)
        if early and early[0] > exits_before:
            on_exit(*early[1:])
        else:
            self._claims[pid] = on_exit

    def reap(self) -> bool:
        """Returns whether any child is left."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            self.exits += 1
            if on_exit := self._claims.pop(pid, None):
                on_exit(status, usage)
                continue
            self._unclaimed[pid] = (self.exits, status, usage)
            if len(self._unclaimed) > _MAX_UNCLAIMED:
                del self._unclaimed[next(iter(self._unclaimed))]

    def kill_all(self) -> None:
        self._claims.clear()
        if not self.reap():
            return
        import psutil  # Slow to import, and not needed when the jobs have ended.

        while descendants := psutil.Process().children(recursive=True):
            for process in descendants:
                try:
                    process.kill()
                except psutil.Error:
                    pass
            if psutil.wait_procs(descendants, _KILL_WAIT_SECONDS)[1]:
                return


def signal_group(leader: int, leader_reaped: bool, number: int = signal.SIGKILL) -> None:
    """Signal a task and all that it started.

    Linux does not reuse a pid while a group of that number has members. So if our leader has been
    reaped and the pid exists again, our group is gone and the number is someone else's.
    """
    if leader_reaped and _exists(leader):
        return
    try:
        # A task may have moved to another group, as a nested broker's shell does.
        if not leader_reaped and os.getpgid(leader) != leader:
            os.kill(leader, number)
        os.killpg(leader, number)
    except OSError:
        pass


def _exists(pid: int) -> bool:
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return False
    return True
