"""Pseudo-terminals for tasks."""

import fcntl
import os
import struct
import termios


def open_pair() -> tuple[int, int]:
    master, slave = os.openpty()
    resize(master, 24, 80)
    return master, slave


def resize(master: int, rows: int, columns: int) -> None:
    fcntl.ioctl(master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))


def take_control() -> None:
    """In a child: lead a new session, whose terminal is standard output."""
    os.setsid()
    fcntl.ioctl(1, termios.TIOCSCTTY, 0)
