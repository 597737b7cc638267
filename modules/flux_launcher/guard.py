"""Keeps a fault, which is an exception that no code expected, to the launch that it arose in."""

import os
import traceback
from collections.abc import Callable
from functools import partial

from flux_common.errors import describe
from flux_launcher.seam import Callback, Loop, Work

_MAX_CAUSE = 1000


def fault_note(error: Exception) -> str:
    """Describe a fault to the user. The note is short, and can always be sent."""
    what = describe(error) if isinstance(error, OSError) else f"{type(error).__name__}: {error}"
    note = f"the launcher cannot go on with this: {what[:_MAX_CAUSE]}"
    for place, line in list(traceback.walk_tb(error.__traceback__))[-1:]:
        note += f" ({os.path.basename(place.f_code.co_filename)}, line {line})"
    return note.encode(errors="backslashreplace").decode()


class GuardedLoop:
    """The loop as one launch uses it: what its callbacks and work raise goes to ``on_fault``."""

    __slots__ = ("_loop", "_on_fault", "unwatch")

    def __init__(self, loop: Loop, on_fault: Callable[[Exception], None]) -> None:
        self._loop = loop
        self._on_fault = on_fault
        self.unwatch = loop.unwatch

    def release(self) -> None:
        """Stop referring to a finished launch, so that it is freed without a garbage collection."""
        self._on_fault = lambda _: None

    def call(self, function: Callable[..., object], *arguments: object) -> None:
        try:
            function(*arguments)
        except Exception as error:
            self._on_fault(error)

    def watch(self, descriptor: int, callback: Callback, writing: bool = False) -> None:
        self._loop.watch(descriptor, partial(self.call, callback), writing)

    def post(self, callback: Callable[..., object], *arguments: object) -> None:
        self._loop.post(partial(self.call, callback, *arguments))

    def blocking(self, work: Work) -> None:
        self._loop.blocking(partial(self._work, work))

    def _work(self, work: Work) -> Work | None:
        try:
            next_step = work()
        except Exception as error:
            self._loop.post(partial(self._on_fault, error))
            return None
        return next_step and partial(self._work, next_step)
