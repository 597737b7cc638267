"""Where ids, messages and jobs' output go: the terminal, or the files of ``--log``."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

if TYPE_CHECKING:
    from flux_cmd.submission.progress import Progress


class Outlet:
    """Enough of a binary file to print to."""

    def __init__(self, send: Callable[[bytes], None]) -> None:
        self._send = send

    def write(self, data: bytes) -> int:
        self._send(bytes(data))
        return len(data)

    def flush(self) -> None:
        pass

    def say(self, line: str) -> None:
        self._send(f"{line}\n".encode(errors="surrogateescape"))


class Pair(NamedTuple):
    stdout: Outlet
    stderr: Outlet


class Outlets:
    """A sweep may have a log for each job, so no file stays open but the last one written."""

    def __init__(self, progress: "Progress | None") -> None:
        self._progress = progress
        self._logs: dict[str, Outlet] = {}
        self._open: BinaryIO | None = None
        self.terminal = Pair(
            Outlet(lambda data: self._show(sys.stdout.buffer, data)),
            Outlet(lambda data: self._show(sys.stderr.buffer, data)),
        )

    def pair(self, log: str | None, log_stderr: str | None) -> Pair:
        if not log and not log_stderr:
            return self.terminal
        stdout = self._log(log) if log else self.terminal.stdout
        return Pair(stdout, self._log(log_stderr) if log_stderr else stdout)

    def _log(self, path: str) -> Outlet:
        if path not in self._logs:
            self._switch_to(path, "wb")  # A bad path shows before its job is submitted.
            self._logs[path] = Outlet(lambda data: self._append(path, data))
        return self._logs[path]

    def _switch_to(self, path: str, mode: str) -> BinaryIO:
        if self._open:
            self._open.close()
        self._open = open(path, mode)  # type: ignore[assignment]  # noqa: SIM115
        assert self._open
        return self._open

    def _append(self, path: str, data: bytes) -> None:
        is_open = self._open and self._open.name == path
        _write_now(self._open if self._open and is_open else self._switch_to(path, "ab"), data)

    def _show(self, file: BinaryIO, data: bytes) -> None:
        if self._progress:
            self._progress.make_room(whole_lines=data.endswith(b"\n"))
        _write_now(file, data)


def _write_now(file: BinaryIO, data: bytes) -> None:
    file.write(data)
    file.flush()
