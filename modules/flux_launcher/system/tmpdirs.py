"""Jobs' temporary directories.

Most jobs never touch theirs. Making and removing a directory allocates and frees a disk block,
which on ext4 costs as much as the job itself, so an untouched one is renamed and used again.

Untouched means that it is empty, and has the mode, owner and attributes of a new one. Its time of
change cannot prove that, since a job can restore it, but it spares us the listing of most
directories that were used. The caller sees to it that no process still holds the directory.
"""

import itertools
import os
import stat
import time
from contextlib import suppress

from flux_common.host.leftovers import remove_tree

_MODE = 0o700
_MAX_SPARE_TMPDIRS = 256
_TO_LOOK = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW | os.O_NOATIME


def _traits(directory: int | str) -> tuple[object, ...]:
    found = os.stat(directory)
    try:
        attributes = os.listxattr(directory)
    except OSError:
        attributes = []  # The file system has none.
    return found.st_mode, found.st_uid, found.st_gid, found.st_mtime_ns, attributes


class ReusedTmpdirs:
    def __init__(self, rundir: str) -> None:
        self._names = (f"{rundir}/.spare-{os.getpid()}-{n}" for n in itertools.count())
        self._spares: list[str] = []
        # Whole seconds suit any file system, and a recent time draws no cleaner of /tmp.
        self._untouched = (int(time.time()) - 2) * 10**9
        self._traits_when_new: tuple[object, ...] = ()

    def make(self, path: str) -> None:
        try:
            os.rename(self._spares.pop(), path)
        except (IndexError, OSError):
            os.mkdir(path, _MODE)
            os.utime(path, ns=(self._untouched, self._untouched))
            self._traits_when_new = self._traits_when_new or _traits(path)

    def put_away(self, path: str) -> bool:
        """Keep a directory for the next job, and ``hide`` it soon. False means ``remove`` it."""
        try:
            directory = os.open(path, _TO_LOOK)
            try:
                used = _traits(directory) != self._traits_when_new or os.listdir(directory)
            finally:
                os.close(directory)
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        if used or len(self._spares) >= _MAX_SPARE_TMPDIRS:
            return False
        self._spares.append(path)
        return True

    def hide(self, path: str) -> None:
        """Take its job's name from a directory that was put away, unless the next job has it."""
        if path not in self._spares:
            return
        try:
            self._spares.remove(path)
            os.rename(path, spare := next(self._names))
            self._spares.append(spare)
        except (ValueError, OSError):
            pass

    def remove(self, path: str) -> None:
        with suppress(OSError):  # What cannot be removed now goes with the run directory.
            if stat.S_ISDIR(os.lstat(path).st_mode):
                remove_tree(path)
            else:
                os.unlink(path)  # The job has put something else there, and a FIFO would hang us.

    def close(self) -> None:
        for spare in self._spares:
            with suppress(OSError):
                os.rmdir(spare)
