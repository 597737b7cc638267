"""A line at the foot of the terminal that shows how far many jobs have got."""

import sys
import time
from collections.abc import Callable
from datetime import timedelta

from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.segment import Segments

from flux.core.handle import Flux

_REDRAW_SECONDS = 0.2
_CLEAR_LINE = "\r\033[K"

#: How many jobs are done, and the words that go before the bar.
Tally = Callable[[], tuple[int, str]]


class Progress:
    """It is drawn by a timer, so its cost does not depend on the number of jobs."""

    def __init__(self, total: int, began: float | None = None) -> None:
        self._total = total
        self._began = began or time.time()
        self._console = Console(force_terminal=True, highlight=False, markup=False)
        self._is_drawn = self._mid_line = False

    def run(self, handle: Flux, tally: Tally) -> None:
        """Run the handle's reactor until it is stopped, with the line drawn."""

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
        segments = list(self._console.render(ProgressBar(self._total, done, width)))
        with self._console.capture() as capture:
            self._console.print(Segments(segments), end="")
        # Without colour, rich draws only the part that is done.
        return capture.get() + " " * (width - sum(len(segment.text) for segment in segments))
