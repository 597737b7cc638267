"""What is checked of a state directory before SQLite sees it.

SQLite takes an empty or missing file for a new database, and deletes the log beside it. It reads
zeros in place of what is missing from a file's end. The offsets here are from its file format.
"""

import errno
import fcntl
import os
import struct
import tempfile
from contextlib import suppress

PAGE_BYTES = 4096

# The page size, and the number of pages.
_HEADER = struct.Struct(">16xH10xI")
_LOG_HEADER_BYTES, _FRAME_HEADER_BYTES = 32, 24
# SQLite locks bytes in this page, and never writes it.
_LOCK_PAGE = (1 << 30) // PAGE_BYTES + 1


def damaged(path: str, how: str) -> OSError:
    advice = "restore its directory from a copy, or move the directory away to start afresh"
    return OSError(errno.EIO, f"{path} is damaged ({how}); {advice}")


def size_of(path: str) -> int:
    try:
        return os.path.getsize(path)
    except FileNotFoundError:
        return 0


def check_still_there(path: str) -> None:
    if not os.path.lexists(path):
        problem = f"{path} was removed or renamed while the instance ran"
        effect = "a new one would lack its jobs and keys, so shut the instance down"
        raise OSError(errno.ESTALE, f"{problem}; {effect}")


def prepare_directory(directory: str) -> None:
    with suppress(FileExistsError):
        os.makedirs(directory, 0o700)
    if not (os.path.isdir(directory) and os.access(directory, os.W_OK)):
        raise OSError(errno.EACCES, f"{directory} is not a directory that can be written to")
    try:
        with tempfile.TemporaryFile(dir=directory) as trial:
            fcntl.lockf(trial, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EINVAL):
            problem = f"the file system of {directory} has no file locks ({error.strerror})"
            advice = "use -Sstatedir=DIR on another one, or have it mounted with locks"
            raise OSError(errno.ENOLCK, f"{problem}, and the KVS needs them; {advice}") from None


def check_whole(path: str) -> None:
    """Refuse a database that is cut short, or that is missing beside its log."""
    log = f"{path}-wal"
    if not os.path.exists(path):
        if os.path.islink(path):
            raise damaged(path, "it is a link to a file that is missing")
        if size_of(log):
            raise damaged(path, f"it is missing, but its log {os.path.basename(log)} is there")
        return
    with open(path, "rb") as file:
        header, size = file.read(_HEADER.size), size_of(path)
    if size < PAGE_BYTES:
        raise damaged(path, f"it is cut short, to {size} bytes" if size else "it is empty")
    page_bytes, pages = _HEADER.unpack(header)
    if page_bytes == PAGE_BYTES and size < pages * PAGE_BYTES:
        # A checkpoint that was interrupted leaves the file short too, but the log has the rest.
        elsewhere = {_LOCK_PAGE, *_pages_in_log(log)}
        if any(page not in elsewhere for page in range(size // PAGE_BYTES + 1, pages + 1)):
            raise damaged(path, f"it is cut short, to {size} of its {pages * PAGE_BYTES} bytes")


def _pages_in_log(log: str) -> list[int]:
    frame = _FRAME_HEADER_BYTES + PAGE_BYTES
    if not (starts := range(_LOG_HEADER_BYTES, size_of(log) - frame + 1, frame)):
        return []
    with open(log, "rb") as file:
        return [int.from_bytes(os.pread(file.fileno(), 4, start), "big") for start in starts]
