"""A job's wait status, as an exit code and in words."""

import os
import signal

_SHELL_SIGNAL_BASE = 128


def exit_code(status: int) -> int:
    return _SHELL_SIGNAL_BASE + os.WTERMSIG(status) if status & 0x7F else os.WEXITSTATUS(status)


def in_words(status: int) -> str:
    code = exit_code(status)
    if 0 < code - _SHELL_SIGNAL_BASE < signal.NSIG:
        return f"task(s) {signal.strsignal(code - _SHELL_SIGNAL_BASE)}"
    return f"task(s) exited with exit code {code}"
