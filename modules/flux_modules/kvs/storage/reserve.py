"""Room on the disk that is set aside for job records and deletions. Storage thread only.

The reserve is a file that holds nothing. Only such a file can keep room from other programs, and
only growing it tells how much room a quota has left, since ``statvfs`` knows of none.

It is larger than the write-ahead log and one transaction, so it can always lend the room that a
checkpoint needs, which emptying the log then pays back.
"""

import errno
import os
import shutil
from contextlib import suppress
from enum import Enum

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)

_LARGEST = 20 << 20
_SMALLEST = 1 << 20
_STEPS = 16


class Need(Enum):
    """What a write is for. The value is the part of the reserve that it must leave alone."""

    DATA = 1.0
    NEW_JOBS = 0.5
    RECORDS = 0.25
    DELETION = 0.0


class Reserve:
    def __init__(self, directory: str, stored: int) -> None:
        """Take at most a third of the room, counting the ``stored`` bytes that are ours already."""
        self._path = os.path.join(directory, "reserve")
        inherited = os.path.exists(self._path)
        self.held = os.path.getsize(self._path) if inherited else 0
        self._plan(stored + self.held + shutil.disk_usage(directory).free)
        # Asking for more than we keep finds out a small quota.
        if not self._grow(self.size if inherited else 2 * self.size):
            self._plan(stored + self.held)
        self._cut(self.size)

    def _plan(self, room: int) -> None:
        self.size = max(min(_LARGEST, room // 3), _SMALLEST)
        self.step = self.size // _STEPS

    def refill(self, spare: int = 0) -> bool:
        """Take back what was lent. Returns whether there was room for that and ``spare`` more."""
        fits = self._grow(self.size + spare)
        self._cut(self.size)
        return fits

    def lend(self, need: Need) -> bool:
        """Give up one step, unless the rest is for greater needs."""
        if self.held <= (floor := int(self.size * need.value)):
            return False
        self._cut(max(self.held - self.step, floor))
        return True

    def why_writes_fail(self) -> int | None:
        """The errno of a trial write, if it fails. SQLite does not tell us its own."""
        try:
            with open(self._path, "ab") as file:
                file.write(bytes(self.step))
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            return error.errno
        finally:
            self._cut(self.held)
        return None

    def remove(self) -> None:
        with suppress(OSError):
            os.unlink(self._path)

    def _grow(self, wanted: int) -> bool:
        """Grow as near to ``wanted`` as there is room for."""
        try:
            with open(self._path, "ab") as file:
                self.held = file.tell()  # Someone may have removed it.
                while self.held < wanted:
                    more = min(self.step, wanted - self.held)
                    os.posix_fallocate(file.fileno(), self.held, more)
                    self.held += more
        except OSError as error:
            self._cut(self.held)
            # Where room cannot be set aside at all, that is no sign of a full disk.
            return error.errno not in NO_ROOM
        return True

    def _cut(self, size: int) -> None:
        self.held = min(self.held, size)
        with suppress(OSError):
            os.truncate(self._path, self.held)
