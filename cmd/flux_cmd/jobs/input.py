"""Gives a running job our standard input, and our terminal if the job is interactive."""

import os
import sys
import termios
import tty
from contextlib import suppress
from typing import Any

from flux.core.handle import Flux
from flux.future import Future
from flux_cmd.instance.stdin import StdinPump, in_background
from flux_common.formats.idset import IDset


class JobInput:
    def __init__(self, handle: Flux, jobid: int, ranks: str | None) -> None:
        self._handle = handle
        self._jobid = int(jobid)
        self._ranks = ranks
        self._attempt = -1
        self._interactive = False
        self._pump: StdinPump | None = None
        self._terminal_settings: list[Any] | None = None
        try:
            self._start_of_input: int | None = os.lseek(0, 0, os.SEEK_CUR)
        except OSError:
            self._start_of_input = None

    def start(self) -> None:
        """Call for each ``start`` event. Nothing is read for a job that would not get it."""
        self._handle.rpc("job-exec.streams", {"id": self._jobid}, 0).then(self._connect)

    def stop(self) -> None:
        if self._pump:
            self._pump.stop()
        if self._terminal_settings:
            with suppress(termios.error):  # The terminal may have hung up.
                termios.tcsetattr(0, termios.TCSADRAIN, self._terminal_settings)
        self._pump = self._terminal_settings = None

    def resize(self) -> None:
        if self._interactive and os.isatty(0):
            columns, rows = os.get_terminal_size(0)
            size = {"id": self._jobid, "rows": rows, "columns": columns}
            if rows and columns:
                self._handle.rpc("job-exec.resize", size, 0)

    def _connect(self, future: Future) -> None:
        try:
            streams = future.get()
        except OSError:
            return  # The job has ended, or is only simulated.
        if not streams["stdin"] or streams["attempt"] <= self._attempt:
            return
        self.stop()
        if self._attempt >= 0 and self._start_of_input is not None:
            os.lseek(0, self._start_of_input, os.SEEK_SET)
        self._attempt, self._interactive = streams["attempt"], streams["interactive"]
        if self._ranks and (absent := IDset(self._ranks) - IDset(f"0-{streams['ntasks'] - 1}")):
            print(f"flux-job: warning: the job has no task {absent} for input", file=sys.stderr)
        if self._interactive:
            self._ranks = self._ranks or "0"
            self.resize()
            if os.isatty(0) and not in_background():
                self._terminal_settings = termios.tcgetattr(0)
                tty.setraw(0, termios.TCSANOW)
        self._pump = StdinPump(self._handle, self._send)

    def _send(self, data: bytes, end: bool) -> list[Future]:
        to = {"id": self._jobid, "attempt": self._attempt, "ranks": self._ranks}
        return [self._handle.rpc("job-exec.input", {**to, "data": data, "end": end}, 0)]
