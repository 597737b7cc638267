"""Keeps a state directory to one instance, where the file system's locks hold on one node only.

An instance puts an empty file there, whose name says which process it is, and touches it every
second. It makes its own file before it looks for others, so two that start together cannot both
miss each other. The process of another file is looked up if it ran on this host. If it ran
elsewhere, the file is watched, and one that stays untouched is removed. Its instance, should it
only have been paused, finds the file gone and writes no more.

The name holds all the facts because an empty file can be made on a full disk.
"""

import errno
import os
import threading
import time
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_PREFIX = "in-use"
_BEAT_SECONDS = 1.0
_SILENCE_SECONDS = 10.0


class _Holder(NamedTuple):
    #: Stands for the boot and the namespace in which ``pid`` has its meaning.
    system: str
    pid: str
    started: str
    #: The inode of the directory. A copy of the directory has another.
    directory: str
    host: str

    @property
    def file_name(self) -> str:
        return ".".join((_PREFIX, *self))


def _start_time(pid: str) -> str:
    """What tells a process from a later one with its number. Empty if it has ended."""
    try:
        fields = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return ""
    return "" if fields[0] in (b"Z", b"X") else fields[19].decode()


def _this_process(directory: str) -> _Holder:
    boot = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    system = f"{zlib.crc32(boot + os.readlink(b'/proc/self/ns/pid')):x}"
    pid, inode = os.readlink("/proc/self"), str(os.stat(directory).st_ino)
    return _Holder(system, pid, _start_time(pid), inode, os.uname().nodename.replace("/", "_"))


def _clock() -> float:
    """Seconds that pass while the host is suspended, too."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _last_touched(path: str) -> int | None:
    # Opening the file makes NFS ask the server, where stat would answer from its cache.
    try:
        with open(path, "rb") as file:
            return os.fstat(file.fileno()).st_mtime_ns
    except FileNotFoundError:
        return None


def in_use(directory: str, where: str = "") -> OSError:
    sentence = f"the state directory {directory} is in use by another instance{where}"
    return OSError(errno.EBUSY, sentence)


class Claim:
    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._us = _this_process(directory)
        self._path = self._path_of(self._us)
        self._ended: list[_Holder] = []
        self._released = threading.Event()
        self._last_beat = _clock()
        descriptor = os.open(self._path, os.O_CREAT | os.O_WRONLY, 0o600)
        # The loop and the storage thread may both be busy for longer than others would wait.
        threading.Thread(target=self._beat, args=(descriptor,), name="claim", daemon=True).start()
        try:
            self._outlast_others()
        except OSError:
            self.release()
            raise

    def is_held(self) -> bool:
        """Costs no system call unless we have been silent for long enough to be taken for dead."""
        if _clock() - self._last_beat < _SILENCE_SECONDS / 2:
            return True
        try:
            os.utime(self._path)
        except OSError as error:
            return error.errno not in (errno.ENOENT, errno.ESTALE)
        return True

    def remove_ended(self) -> None:
        """Remove the files that killed instances have left."""
        for holder in self._ended:
            with suppress(FileNotFoundError):
                os.unlink(self._path_of(holder))

    def release(self) -> None:
        self._released.set()
        with suppress(OSError):
            os.unlink(self._path)

    def _path_of(self, holder: _Holder) -> str:
        return os.path.join(self._directory, holder.file_name)

    def _beat(self, descriptor: int) -> None:
        while not self._released.wait(_BEAT_SECONDS):
            with suppress(OSError):
                os.utime(descriptor)
                if not os.fstat(descriptor).st_nlink:
                    break
                self._last_beat = _clock()
        os.close(descriptor)

    def _outlast_others(self) -> None:
        us, elsewhere = self._us, {}
        for name in os.listdir(self._directory):
            prefix, *fields = name.split(".", len(us))
            if prefix != _PREFIX or len(fields) != len(us) or (other := _Holder(*fields)) == us:
                continue
            if (other.system, other.host) != (us.system, us.host):
                elsewhere[other] = _last_touched(self._path_of(other))
            elif other.directory == us.directory and _start_time(other.pid) == other.started:
                raise in_use(self._directory, f", process {other.pid} on this host")
            self._ended.append(other)
        deadline = _clock() + _SILENCE_SECONDS
        while elsewhere and _clock() < deadline:
            time.sleep(_BEAT_SECONDS / 4)
            for other, touched in list(elsewhere.items()):
                if (latest := _last_touched(self._path_of(other))) is None:
                    del elsewhere[other]
                elif latest != touched:
                    raise in_use(self._directory, f", process {other.pid} on {other.host}")
        if elsewhere:
            self.remove_ended()  # At once, in case one of them wakes.
