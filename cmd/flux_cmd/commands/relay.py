import errno
import os
import socket
import sys
import threading
from contextlib import suppress

from flux.core._dialing import open_local
from flux.core._relay import greeting
from flux_common.errors import describe
from flux_common.options import argument, option

_CHUNK = 1 << 18


def main(
    path: str = argument("PATH"),
    many: bool = option("--many", "Carry all the connections of a flux proxy."),
) -> int:
    """Connect standard input and output to a broker's socket. ssh:// URIs run this.

    Example: flux relay /tmp/flux-x/local-0
    """
    try:
        broker = open_local(path)
    except OSError as error:
        reason = describe(error).removeprefix("Unable to connect to Flux: ")
        _write(greeting(error.errno or errno.EIO, reason))
        return 1
    _write(greeting())
    if many:
        _serve_many(path, broker)
    else:
        _copy_both_ways(broker)
    return 0


def _write(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def _copy_both_ways(connection: socket.socket) -> None:
    """Join our standard input and output to ``connection``, until its other end closes."""

    def copy_input() -> None:
        with suppress(ConnectionError):
            while data := os.read(0, _CHUNK):
                connection.sendall(data)
        with suppress(OSError):
            connection.shutdown(socket.SHUT_WR)

    threading.Thread(target=copy_input, daemon=True).start()
    with suppress(ConnectionError):
        while data := connection.recv(_CHUNK):
            _write(data)


def _serve_many(path: str, idle: socket.socket) -> None:
    """Be the far end of a tunnel. ``idle`` is a silent connection that shows the broker's end."""
    import asyncio

    from flux_cmd.instance.tunnel import Tunnel

    ours, theirs = socket.socketpair()

    async def serve() -> None:
        reader, writer = await asyncio.open_connection(sock=theirs)
        watched, _keeps_it_open = await asyncio.open_connection(sock=idle)
        waits = (Tunnel(reader, writer).serve_broker(path), watched.read())
        tasks = [asyncio.ensure_future(wait) for wait in waits]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        writer.close()
        await writer.wait_closed()

    threading.Thread(target=asyncio.run, args=(serve(),), daemon=True).start()
    _copy_both_ways(ours)
