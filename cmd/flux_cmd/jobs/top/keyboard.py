"""Single key presses from the terminal."""

import os
import re
import select
import termios
import tty
from collections.abc import Iterator
from contextlib import contextmanager

_KEY = re.compile(r"\x1b[\[O][0-9;]*[A-Za-z~]|.", re.DOTALL)
_ARROWS = {"A": "k", "B": "j", "C": "l", "D": "h"}


@contextmanager
def unbuffered() -> Iterator[None]:
    before = termios.tcgetattr(0)
    try:
        tty.setcbreak(0, termios.TCSANOW)
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)


def read_keys(timeout: float) -> list[str]:
    """The keys pressed within the time, with the arrows as h, j, k and l."""
    if not select.select([0], [], [], max(timeout, 0))[0]:
        return []
    if not (data := os.read(0, 4096)):
        raise KeyboardInterrupt  # The terminal is gone.
    keys = _KEY.findall(data.decode(errors="replace"))
    return [_ARROWS.get(key[-1], "") if len(key) > 1 else key for key in keys]
