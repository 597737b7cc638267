"""A progress bar of one line. A terminal and Jupyter both redraw a line after a carriage return."""

import sys
import threading
import time
from concurrent.futures import Future
from typing import Any

from flux.functions._worker_jobs import show

_REDRAW_SECONDS = 0.1
_BAR_WIDTH = 24


class Progress:
    """In a file, such as a batch job's log, only the last state is written."""

    def __init__(self, total: int | None) -> None:
        self._total = total
        self._done = self._failed = 0
        self._began = self._drawn = time.monotonic()
        self._live = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
        self._closed = False
        self._lock = threading.RLock()
        if self._live:
            self._draw("")

    def count(self, calls: int, future: Future[Any]) -> None:
        if future.cancelled():
            return
        with self._lock:
            self._done += calls
            self._failed += calls if future.exception() else 0
            if self._done == self._total:
                self.close()
            elif self._live and time.monotonic() >= self._drawn + _REDRAW_SECONDS:
                self._draw("")

    def close(self, at_least: int = 0) -> None:
        """The reader may have the last result before that has been counted."""
        with self._lock:
            self._done = max(self._done, at_least)
            self._draw("\n")
            self._closed = True

    def _draw(self, end: str) -> None:
        if self._closed:
            return
        self._drawn = time.monotonic()
        seconds = self._drawn - self._began
        line = f"{self._done:,} calls"
        if self._total:
            bar = "#" * (_BAR_WIDTH * self._done // self._total)
            line = f"[{bar:<{_BAR_WIDTH}}] {self._done:,} of {self._total:,} calls"
        line += f", {self._failed:,} failed" if self._failed else ""
        line += f" in {seconds:.0f} s"
        if self._total and 0 < self._done < self._total and not end:
            line += f", {seconds * (self._total / self._done - 1):.0f} s left"
        show("stderr", f"\r{line:<78}{end}" if self._live else line + end)
