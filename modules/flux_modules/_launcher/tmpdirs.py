"""Jobs' temporary directories.

Most jobs never touch theirs. Making and removing a directory allocates and frees a disk block,
which on ext4 costs as much as the job itself, so an untouched one is renamed and used again.
"""

import itertools
import os
import stat

_MODE = 0o700
_MAX_SPARES = 256


class Tmpdirs:
    def __init__(self, rundir: str) -> None:
        self._names = (f"{rundir}/.spare-{os.getpid()}-{n}" for n in itertools.count())
        self._spares: list[str] = []

    def make(self, path: str) -> None:
        try:
            os.rename(self._spares.pop(), path)
        except (IndexError, FileNotFoundError):
            os.mkdir(path, _MODE)

    def put_away(self, path: str) -> bool:
        """The quick way to be rid of a directory. False if it takes ``remove``."""
        try:
            untouched = os.lstat(path).st_mode == stat.S_IFDIR | _MODE and not os.listdir(path)
            if not untouched or len(self._spares) >= _MAX_SPARES:
                return False
            os.rename(path, spare := next(self._names))
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        self._spares.append(spare)
        return True

    def remove(self, path: str) -> None:
        if os.path.lexists(path):
            import shutil  # Slow to import, and most jobs leave nothing behind.

            shutil.rmtree(path, ignore_errors=True)

    def close(self) -> None:
        for spare in self._spares:
            try:
                os.rmdir(spare)
            except OSError:
                pass
