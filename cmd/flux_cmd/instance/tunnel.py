"""Many connections to one broker, through one ssh session.

A packet is a channel's number, a length and that many bytes. No bytes close the channel, and the
first bytes on a new number open one. The relay's end waits for the broker, which always reads in
the end. The proxy's end never waits for a client, but drops one that falls too far behind.
"""

import asyncio
import itertools
import struct
from collections.abc import AsyncIterator
from contextlib import suppress

from flux_common.protocol.wire import MAX_BACKLOG

_HEADER = struct.Struct("!QI")
_CHUNK = 1 << 16


class Tunnel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._sending = asyncio.Lock()
        self._channels: dict[int, asyncio.StreamWriter] = {}
        self._numbers = itertools.count(1)
        self._pumps: set[asyncio.Task[None]] = set()

    async def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """At the proxy: carry a new client."""
        # Numbered only now, so that the relay sees new numbers in order.
        with suppress(ConnectionError):
            if first := await reader.read(_CHUNK):
                self._open(next(self._numbers), reader, writer, first)
                return
        writer.close()

    async def serve_clients(self) -> None:
        """At the proxy, until the relay is gone."""
        async for number, data in self._packets():
            if client := self._channels.get(number):
                client.write(data)
                if not data:
                    self._channels.pop(number).close()
                elif client.transport.get_write_buffer_size() > MAX_BACKLOG:
                    self._channels.pop(number).transport.abort()

    async def serve_broker(self, path: str) -> None:
        """At the relay, until the proxy is gone."""
        newest = 0
        async for number, data in self._packets():
            if number > newest:
                newest = number
                self._open(number, *await asyncio.open_unix_connection(path), b"")
            if broker := self._channels.get(number):
                with suppress(ConnectionError):
                    broker.write(data)
                    await broker.drain()
                if not data:
                    self._channels.pop(number, None)
                    broker.close()

    async def _packets(self) -> AsyncIterator[tuple[int, bytes]]:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                number, size = _HEADER.unpack(await self._reader.readexactly(_HEADER.size))
                yield number, await self._reader.readexactly(size)
        for channel in self._channels.values():
            channel.close()

    def _open(
        self, number: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, first: bytes
    ) -> None:
        self._channels[number] = writer
        if first:
            self._send(number, first)
        pump = asyncio.create_task(self._pump(number, reader, writer))
        self._pumps.add(pump)
        pump.add_done_callback(self._pumps.discard)

    async def _pump(
        self, number: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with suppress(ConnectionError):
            while data := await reader.read(_CHUNK):
                self._send(number, data)
                async with self._sending:  # Python 3.10 lets only one task wait in drain.
                    await self._writer.drain()
        self._channels.pop(number, None)
        self._send(number, b"")
        writer.close()

    def _send(self, number: int, data: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(_HEADER.pack(number, len(data)) + data)
