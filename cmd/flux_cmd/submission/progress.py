"""A line at the foot of the terminal that shows how far many jobs have got."""

import shutil
import sys
import time
from datetime import timedelta

_REDRAW_SECONDS = 0.1
_CLEAR_LINE = "\r\033[K"


class Progress:
    def __init__(self, total: int) -> None:
        self._total = total
        self._began = time.monotonic()
        self._drawn_at = 0.0
        self._line = ""

    def clear(self) -> None:
        """Make room for other output. The next update draws the line again."""
        if self._line:
            self._line, self._drawn_at = "", 0.0
            print(_CLEAR_LINE, end="", flush=True)

    def update(self, done: int, counts: str) -> None:
        now = time.monotonic()
        if now - self._drawn_at < _REDRAW_SECONDS and done < self._total:
            return
        self._drawn_at = now
        rate = done / max(now - self._began, 0.001)
        seconds = (self._total - done) / rate if 0 < done < self._total else now - self._began
        clock = f"{timedelta(seconds=round(seconds))}{' left' if 0 < done < self._total else ''}"
        figures = f"{done / self._total:6.1%} {rate:.0f} job/s {clock}"
        width = max(shutil.get_terminal_size().columns - len(counts) - len(figures) - 5, 0)
        filled = width * done // self._total
        self._line = f"{counts} [{'#' * filled}{' ' * (width - filled)}] {figures}"
        sys.stdout.write(_CLEAR_LINE + self._line)
        sys.stdout.flush()

    def finish(self) -> None:
        if self._line:
            print()
