"""Jobs' temporary directories.

Most jobs never touch theirs. Making and removing a directory allocates and frees a disk block,
which on ext4 costs as much as the job itself, so an untouched one is renamed and used again.
It is known by its modification time, which we set in the past, and which any use would change.
"""

import itertools
import os
import stat
import time

_MODE = 0o700
_MAX_SPARES = 256


class Tmpdirs:
    def __init__(self, rundir: str) -> None:
        self._names = (f"{rundir}/.spare-{os.getpid()}-{n}" for n in itertools.count())
        self._spares: list[str] = []
        # Whole seconds suit any file system, and a recent time draws no cleaner of /tmp.
        self._untouched = (int(time.time()) - 2) * 10**9

    def make(self, path: str) -> None:
        try:
            os.rename(self._spares.pop(), path)
        except (IndexError, FileNotFoundError):
            os.mkdir(path, _MODE)
            os.utime(path, ns=(self._untouched, self._untouched))

    def put_away(self, path: str) -> bool:
        """The quick way to be rid of a directory, with ``hide``. False if it takes ``remove``."""
        try:
            found = os.lstat(path)
            untouched = (
                found.st_mode == stat.S_IFDIR | _MODE and found.st_mtime_ns == self._untouched
            )
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        if not untouched or len(self._spares) >= _MAX_SPARES:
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
        if os.path.lexists(path):
            try:
                import shutil  # Slow to import, and most jobs leave nothing behind.
            except OSError:
                return  # We are out of descriptors. It goes with the run directory.
            shutil.rmtree(path, ignore_errors=True)

    def close(self) -> None:
        for spare in self._spares:
            try:
                os.rmdir(spare)
            except OSError:
                pass
