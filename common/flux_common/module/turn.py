"""A turn is one pass of a broker's loop: it reads all its input, and then does the work once.

Handlers only note what has to be done. When the loop has read all that was waiting, the turn
runs the noted callbacks, each once, always from the earliest stage that has any. So work that
causes more work settles before anything is committed, and one commit and one packet for each
link carry the whole turn. There are no timers: an idle broker answers at once.
"""

import asyncio
from collections.abc import Callable
from enum import IntEnum

# Modules that keep each other busy must not keep the loop from its sockets.
_MAX_ROUNDS = 200

OnFault = Callable[[Exception], None]


class Stage(IntEnum):
    WORK = 0
    COMMIT = 1
    OUTPUT = 2


class Turn:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._stages: list[dict[Callable[[], None], OnFault | None]] = [{} for _ in Stage]
        self._scheduled = False

    def later(
        self, stage: Stage, callback: Callable[[], None], on_fault: OnFault | None = None
    ) -> None:
        """Run ``callback`` in this turn: once, however often it is asked for."""
        self._stages[stage][callback] = on_fault
        if not self._scheduled:
            self._scheduled = True
            self._loop.call_soon(self._run)

    def _run(self) -> None:
        for _ in range(_MAX_ROUNDS):
            for waiting in self._stages:
                if waiting:
                    self._run_stage(waiting)
                    break
            else:
                self._scheduled = False
                return
        for waiting in self._stages[Stage.COMMIT :]:
            self._run_stage(waiting)
        self._loop.call_soon(self._run)

    def _run_stage(self, waiting: dict[Callable[[], None], OnFault | None]) -> None:
        for callback in list(waiting):
            on_fault = waiting.pop(callback)
            try:
                callback()
            except Exception as error:
                if on_fault:
                    on_fault(error)
                else:
                    context = {"message": repr(callback), "exception": error}
                    self._loop.call_exception_handler(context)
