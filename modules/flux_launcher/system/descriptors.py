"""Pipes, sockets and terminals, as bare descriptors."""

import ctypes
import fcntl
import os
import select
import socket
import struct
import termios
from collections.abc import Iterable

from flux_common.errors import plain

pipe, dup, read, write, close = os.pipe, os.dup, os.read, os.write, os.close
isatty, set_blocking = os.isatty, os.set_blocking

_libc = ctypes.PyDLL(None, use_errno=True)
_AF_UNIX, _STREAM_CLOEXEC = int(socket.AF_UNIX), socket.SOCK_STREAM | socket.SOCK_CLOEXEC


def socket_pair() -> tuple[int, int]:
    """The ``socket`` module's objects cost ten times as much."""
    ends = (ctypes.c_int * 2)()
    if _libc.socketpair(_AF_UNIX, _STREAM_CLOEXEC, 0, ends):
        raise plain(ctypes.get_errno())
    return ends[0], ends[1]


def open_terminal() -> tuple[int, int]:
    master, slave = os.openpty()
    resize_terminal(master, 24, 80)
    return master, slave


def resize_terminal(master: int, rows: int, columns: int) -> None:
    fcntl.ioctl(master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))


def poll(descriptors: Iterable[int]) -> list[tuple[int, int]]:
    """Those that have data or have ended, each with its ``select.POLL*`` bits. It does not wait."""
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return poller.poll(0)
