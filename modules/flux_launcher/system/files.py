"""The calls that touch a user's paths. Any of them may hang, so all are blocking work."""

import errno
import os
import stat
from collections.abc import Callable, Iterable

from flux_common.errors import plain
from flux_common.formats.jobspec.program import File

# As much of a #! line as Linux reads.
_LINE_BYTES = 256


def check_directory(path: str) -> None:
    # Only stat tells why a directory cannot be entered, and it costs several times as much.
    if not os.access(f"{path}/.", os.F_OK):
        os.stat(f"{path}/.")


def open_file(path: str, writing: bool) -> int:
    # Always O_APPEND, so that jobs and tasks with one file do not write over each other.
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND if writing else os.O_RDONLY
    return os.open(path, flags | os.O_NOCTTY, 0o666)


def empty_file(descriptor: int, still_wanted: Callable[[], bool]) -> None:
    """Unlike O_TRUNC, this lets a job that was cancelled while its open hung spare the file."""
    found = os.fstat(descriptor)
    if stat.S_ISREG(found.st_mode) and still_wanted():
        if found.st_size:
            os.ftruncate(descriptor, 0)
        else:
            os.utime(descriptor)  # O_TRUNC does this too, and make relies on it.


def read_text(path: str, max_characters: int) -> str:
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        return file.read(max_characters)


def write_files(files: Iterable[File], directory: str) -> None:
    # Links come last, so that nothing is written through one.
    for file in sorted(files, key=lambda file: stat.S_ISLNK(file.mode)):
        path, permissions = os.path.join(directory, file.path), stat.S_IMODE(file.mode)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if stat.S_ISLNK(file.mode):
            os.symlink(file.data, os.fsencode(path))
        elif stat.S_ISDIR(file.mode):
            os.makedirs(path, exist_ok=True)
            os.chmod(path, permissions | stat.S_IRWXU)
        else:
            with open(path, "wb") as output:
                output.write(file.data)
                output.truncate(file.size)
            os.chmod(path, permissions)


def find_program(name: str, path: str, cwd: str, note: Callable[[str], None]) -> str:
    """Look through ``path``, which is the job's PATH. ``note`` gets each place that is tried."""
    if "/" in name:
        return name
    problem = errno.ENOENT
    for directory in path.split(":") if name else ():
        if not directory.startswith("/"):
            directory = os.path.abspath(os.path.join(cwd, directory))
        note(candidate := f"{directory}/{name}")
        if os.access(candidate, os.F_OK) and not os.path.isdir(candidate):
            if os.access(candidate, os.X_OK):
                return candidate
            problem = errno.EACCES
    raise plain(problem)


def explain_missing_program(name: str, found: str | None, cwd: str) -> str:
    """What to add to ENOENT, which has several causes. ``found`` is what the search found."""
    if found is None:
        here = os.path.isfile(os.path.join(cwd, name))
        return f" (it is not on the PATH; did you mean ./{name}?)" if here else ""
    try:
        with open(os.path.join(cwd, found), "rb") as program:
            line = program.readline(_LINE_BYTES).removesuffix(b"\n")
    except OSError:
        return ""
    if line.startswith(b"\x7fELF"):
        return " (the file exists, but the loader that it was built for does not)"
    interpreter = os.fsdecode(line[2:].replace(b"\t", b" ").strip(b" ").partition(b" ")[0])
    if not line.startswith(b"#!") or os.path.exists(os.path.join(cwd, interpreter)):
        return ""
    cause = "; the script has Windows line ends" if interpreter.endswith("\r") else ""
    return f" (its interpreter {interpreter!r} does not exist{cause})"
