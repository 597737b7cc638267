"""Replaces this process with another program."""

import errno
import os
import signal
import sys

from flux_cmd.framework.cli import warn


def replace_with(command: list[str]) -> int:
    """Returns, with a shell's exit code, only if the program cannot be run."""
    sys.stdout.flush()
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        warn(f"{command[0]}: {error.strerror}")
        return 127 if error.errno == errno.ENOENT else 126
