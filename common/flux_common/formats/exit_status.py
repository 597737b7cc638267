"""A wait status, as an exit code and in words."""

import signal

#: A shell adds this to the number of a fatal signal.
SIGNAL_BASE = 128


def exit_code(status: int) -> int:
    return SIGNAL_BASE + (status & 0x7F) if status & 0x7F else status >> 8


def in_words(status: int) -> str:
    code = exit_code(status)
    if 0 < code - SIGNAL_BASE < signal.NSIG:
        return f"task(s) {signal.strsignal(code - SIGNAL_BASE)}"
    return f"task(s) exited with exit code {code}"
