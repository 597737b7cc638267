"""Where ids, messages and jobs' output go: the files of ``--log``, or the terminal.

An outlet is one such place. On the terminal they make room for the progress bar, if there is one.
"""

import sys
import time
from collections.abc import Callable
from datetime import timedelta
from io import IOBase
from typing import IO, NamedTuple

from flux.core.handle import Flux

_REDRAW_SECONDS = 0.2
_CLEAR_LINE = "\r\033[K"


class Progress:
    """A line at the foot of the terminal. A timer draws it, so more jobs do not make it dearer."""

    def __init__(self, total: int, began: float | None = None) -> None:
        from rich.console import Console

        self._total = total
        self._began = began or time.time()
        self._console = Console(force_terminal=True, highlight=False, markup=False)
        self._is_drawn = self._mid_line = False

    def run(self, handle: Flux, tally: Callable[[], tuple[int, str]]) -> None:
        """Run the reactor until it is stopped. ``tally`` gives the jobs done, and words to show."""

        def tick() -> None:
            if not self._mid_line:
                self._draw(*tally())
            handle._reactor.after(_REDRAW_SECONDS, tick)

        tick()
        try:
            handle.reactor_run()
        finally:
            if self._mid_line:
                print()
            self._draw(*tally())
            print(flush=True)

    def make_room(self, whole_lines: bool) -> None:
        """Other output is about to be written."""
        if self._is_drawn:
            print(_CLEAR_LINE, end="", flush=True)
        self._is_drawn, self._mid_line = False, not whole_lines

    def _draw(self, done: int, counts: str) -> None:
        elapsed = max(time.time() - self._began, 0.001)
        rate, is_under_way = done / elapsed, 0 < done < self._total
        clock = timedelta(seconds=round((self._total - done) / rate if is_under_way else elapsed))
        figures = f"{done / self._total:6.1%} {rate:.1f} job/s {clock}{' left' * is_under_way}"
        columns = self._console.width - 1
        width = columns - len(counts) - len(figures) - 2
        line = f"{counts} {self._bar(done, width)} {figures}" if width > 0 else figures[:columns]
        sys.stdout.write(_CLEAR_LINE + line)
        sys.stdout.flush()
        self._is_drawn = True

    def _bar(self, done: int, width: int) -> str:
        from rich.progress_bar import ProgressBar
        from rich.segment import Segments

        segments = list(self._console.render(ProgressBar(self._total, done, width)))
        with self._console.capture() as capture:
            self._console.print(Segments(segments), end="")
        # Without colour, rich draws only the part that is done.
        return capture.get() + " " * (width - sum(len(segment.text) for segment in segments))


def progress_bar(total: int, began: float | None = None) -> Progress | None:
    if not sys.stdout.isatty():
        print("flux: WARNING: stdout is not a tty. Ignoring --progress option", file=sys.stderr)
        return None
    return Progress(total, began)


class Outlet(IOBase):
    """A binary file that can only be written to."""

    def __init__(self, send: Callable[[bytes], None]) -> None:
        self._send = send

    def write(self, data: bytes) -> int:
        self._send(bytes(data))
        return len(data)

    def say(self, line: str) -> None:
        self._send(f"{line}\n".encode(errors="surrogateescape"))


class OutletPair(NamedTuple):
    stdout: Outlet
    stderr: Outlet


class Outlets:
    """A sweep may have a log for each job, so no file stays open but the last one written."""

    def __init__(self, progress: Progress | None) -> None:
        self._progress = progress
        self._logs: dict[str, Outlet] = {}
        self._open: IO[bytes] | None = None
        self.terminal = OutletPair(
            Outlet(lambda data: self._show(sys.stdout.buffer, data)),
            Outlet(lambda data: self._show(sys.stderr.buffer, data)),
        )

    def pair(self, log: str | None, log_stderr: str | None) -> OutletPair:
        if not log and not log_stderr:
            return self.terminal
        stdout = self._log(log) if log else self.terminal.stdout
        return OutletPair(stdout, self._log(log_stderr) if log_stderr else stdout)

    def _log(self, path: str) -> Outlet:
        if path not in self._logs:
            self._opened(path, "wb")  # A bad path is refused before its job is submitted.
            self._logs[path] = Outlet(lambda data: _write_now(self._opened(path, "ab"), data))
        return self._logs[path]

    def _opened(self, path: str, mode: str) -> IO[bytes]:
        if not self._open or self._open.name != path:
            if self._open:
                self._open.close()
            self._open = open(path, mode)  # noqa: SIM115
        return self._open

    def _show(self, file: IO[bytes], data: bytes) -> None:
        if self._progress:
            self._progress.make_room(whole_lines=data.endswith(b"\n"))
        _write_now(file, data)


def _write_now(file: IO[bytes], data: bytes) -> None:
    file.write(data)
    file.flush()
