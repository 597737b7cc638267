"""One line on the terminal that says what a job is waiting for, and for how long."""

import os
import sys
import time

from flux.core.handle import Flux
from flux.job import JobID

_DELAY_SECONDS = 2.0
_AFTER_EVENT = {
    "submit": "submitted",
    "validate": "resolving dependencies",
    "depend": "waiting for priority assignment",
    "priority": "waiting for resources",
    "alloc": "starting",
    "start": "started",
    "clean": "ended",
}


def is_wanted() -> bool:
    return all(map(os.isatty, (0, 1, 2))) and "FLUX_ATTACH_NONINTERACTIVE" not in os.environ


class StatusLine:
    def __init__(self, handle: Flux, jobid: JobID, at_once: bool) -> None:
        self._reactor = handle._reactor
        self._jobid = jobid
        self._status = ""
        self._submitted = 0.0
        self._shown = at_once
        self._over = False
        self._reactor.after(1.0 if at_once else _DELAY_SECONDS, self._tick)

    def follow(self, event: str, timestamp: float) -> None:
        self._submitted = self._submitted or timestamp
        self._status = _AFTER_EVENT.get(event, self._status)
        if self._shown:
            self._draw()
        if event in ("start", "exception", "clean"):
            self.end()

    def end(self) -> None:
        if self._shown and not self._over:
            print(file=sys.stderr, flush=True)
        self._over = True

    def _tick(self) -> None:
        if not self._over:
            self._shown = True
            self._draw()
            self._reactor.after(1.0, self._tick)

    def _draw(self) -> None:
        if not self._over:
            minutes, seconds = divmod(max(0, int(time.time() - self._submitted)), 60)
            clock = f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"
            text = f"flux-job: {self._jobid} {self._status}"
            print(f"\r{text:<70} {clock}", end="", file=sys.stderr, flush=True)
