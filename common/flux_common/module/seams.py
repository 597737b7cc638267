"""All that a module may touch outside itself.

The broker supplies the real things, and a simulator can supply others. So a module never reads
the clock, starts a thread or a process, or draws a random number on its own.
"""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from flux_common.module.turn import Turn

T = TypeVar("T")


class Worker(Protocol):
    """A thread that runs blocking functions in the order given."""

    def submit(
        self,
        function: Callable[[], T],
        on_result: Callable[[T], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        """Run ``function`` on the thread, then one of the callbacks on the loop."""

    def close(self) -> None:
        """End the thread once it has run what it was given."""


class Helper(Protocol):
    """A child process that exchanges frames with its module."""

    def send(self, body: bytes) -> None: ...

    def close(self) -> None:
        """Hang up, which tells the helper to end what it started and exit."""


class Machine(Protocol):
    def now(self) -> float:
        """Seconds since the epoch. Timers use the loop's own clock."""

    def token(self) -> int:
        """A random 63-bit number."""

    def describe(self) -> dict[str, Any]:
        """What this node offers to jobs: its ``cores``, ``gpus`` and bytes of ``memory``."""

    def start_worker(self, name: str) -> Worker: ...

    def start_helper(
        self, module: str, on_frame: Callable[[bytes], None], on_exit: Callable[[], None]
    ) -> Helper:
        """Run a Python module's ``main``. ``on_exit`` follows when all its processes are gone."""


class Host(Protocol):
    """The broker, as its modules see it. They only read these attributes."""

    rank: int
    #: In a served instance this grows. It is the highest rank that was ever given, plus one.
    size: int
    attrs: dict[str, str]
    config: dict[str, Any]
    loop: asyncio.AbstractEventLoop
    turn: Turn
    machine: Machine
    #: On rank 0: whether there has been a sign that the instance is about to end.
    ending: bool
    #: Whether the instance is one of ``flux serve``, whose nodes come and go, and outlive rank 0.
    served: bool
    #: On a served rank 0: whether it is exiting, but leaves nodes and jobs for its successor.
    handing_over: bool
    #: False until the broker has loaded its modules for the first time.
    modules_loaded: bool

    def log(self, source: str, level: int, text: str) -> None:
        """Log a line at a syslog level."""
