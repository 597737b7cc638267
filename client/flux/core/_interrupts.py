"""Keeps Ctrl-C out of a handle's bookkeeping, where it would lose a message or a callback.

An interrupt that strikes there is held, and raised by the next ``check``. Anywhere else, as in a
user's callback or in ``poll``, it is raised at once. A program's own SIGINT handler is left alone.
"""

import _signal  # type: ignore[import-not-found]  # `signal` converts to enums, at ten times the cost.
import select
from collections.abc import Callable
from threading import get_ident
from types import CodeType, FrameType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_MAX_POLL_SECONDS = 86400.0
# The modules whose code runs between the reactor and a user's callback.
_SHIELDED_MODULES = frozenset(
    {"flux.core._reactor", "flux.core._mailbox", "flux.core.watchers", "flux.future", "fnmatch"}
)

_atomic: set[CodeType] = set()
#: The thread that an interrupt is being held for.
_held_for: int | None = None


def atomic(function: F) -> F:
    """Hold interrupts while this function, or anything that it calls, runs. It must not wait."""
    _atomic.add(function.__code__)
    return function


def guard() -> bool:
    """Begin to hold interrupts. If it returns True, call ``unguard`` afterwards."""
    if _signal.getsignal(_signal.SIGINT) is not _signal.default_int_handler:
        return False
    try:
        _signal.signal(_signal.SIGINT, _on_interrupt)
    except ValueError:  # This is not the main thread, so it is never interrupted.
        return False
    return True


def unguard() -> None:
    if _signal.getsignal(_signal.SIGINT) is _on_interrupt:
        _signal.signal(_signal.SIGINT, _signal.default_int_handler)


def check() -> None:
    global _held_for
    if _held_for and _held_for == get_ident():
        _held_for = None
        raise KeyboardInterrupt


def poll(poller: "select.poll", seconds: float) -> list[tuple[int, int]]:
    """All of a handle's waiting is done here. An interrupt that is being held is raised first."""
    check()
    return poller.poll(min(max(seconds, 0), _MAX_POLL_SECONDS) * 1000)


def _on_interrupt(_: int, frame: FrameType | None) -> None:
    global _held_for
    # A held interrupt may be stuck behind a long callback, so a second one is raised at once.
    hold = frame and not _held_for and frame.f_globals.get("__name__") in _SHIELDED_MODULES
    while frame and not hold:
        hold, frame = frame.f_code in _atomic, frame.f_back
    _held_for = get_ident() if hold else None
    if not hold:
        raise KeyboardInterrupt
