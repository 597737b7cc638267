"""Many connections to one broker, through one ssh session.

Each connection is a numbered channel between ``flux proxy`` and ``flux relay``. A packet has a
channel's number, and either bytes for it or credit. One with neither closes the channel, and the
first bytes on a new number open one.

An end may send ``WINDOW`` bytes on a channel, and more as it gets credit. The other end credits
what its client or its broker has taken. So a connection that is not read holds up only itself,
and costs a bounded amount of memory.
"""

import asyncio
import itertools
import struct
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

WINDOW = 1 << 20
# The channel's number, how many bytes follow, and the credit.
_HEADER = struct.Struct("!QII")
_CHUNK = 1 << 16


class _Channel:
    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self.writer = writer
        self.credit = WINDOW
        #: Set when credit has come, or when the channel has closed.
        self.changed = asyncio.Event()
        #: The bytes that have come since credit was last due.
        self.received = 0
        self.draining = asyncio.Lock()  # Python 3.10 lets only one task wait in drain.


class Tunnel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._channels: dict[int, _Channel] = {}
        self._numbers = itertools.count(1)
        self._tasks: set[asyncio.Task[None]] = set()

    async def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """At the proxy: carry a new client."""
        # A client gets its number with its first bytes, so the relay sees new numbers in order.
        with suppress(ConnectionError):
            if first := await reader.read(_CHUNK):
                self._open(number := next(self._numbers), reader, writer).credit -= len(first)
                self._send(number, first)
                return
        writer.close()

    async def serve_clients(self) -> None:
        """At the proxy, until the relay is gone."""
        await self._receive(None)

    async def serve_broker(self, path: str) -> None:
        """At the relay, until the proxy is gone and the broker has taken all that it sent."""
        await self._receive(path)
        await asyncio.gather(*self._tasks)

    async def _receive(self, broker_path: str | None) -> None:
        """All channels share this loop, so it never waits for one of them to be read."""
        newest = 0
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                number, size, credit = _HEADER.unpack(await self._reader.readexactly(_HEADER.size))
                data = await self._reader.readexactly(size)
                if broker_path and number > newest:
                    newest = number
                    self._open(number, *await asyncio.open_unix_connection(broker_path))
                if not (channel := self._channels.get(number)):
                    continue
                if credit:
                    channel.credit += credit
                    channel.changed.set()
                elif data:
                    self._deliver(number, channel, data)
                else:
                    self._close(number)
        for number in list(self._channels):
            self._close(number)

    def _deliver(self, number: int, channel: _Channel, data: bytes) -> None:
        if not channel.writer.is_closing():
            channel.writer.write(data)
        channel.received += len(data)
        if channel.received >= WINDOW // 2:
            self._start(self._give_credit(number, channel, channel.received))
            channel.received = 0

    async def _give_credit(self, number: int, channel: _Channel, credit: int) -> None:
        with suppress(ConnectionError):
            async with channel.draining:
                await channel.writer.drain()
        self._send(number, b"", credit)

    def _open(
        self, number: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> _Channel:
        self._channels[number] = channel = _Channel(writer)
        self._start(self._pump(number, channel, reader))
        return channel

    async def _pump(self, number: int, channel: _Channel, reader: asyncio.StreamReader) -> None:
        with suppress(ConnectionError):
            while number in self._channels:
                if not channel.credit:
                    channel.changed.clear()
                    await channel.changed.wait()
                elif data := await reader.read(min(channel.credit, _CHUNK)):
                    channel.credit -= len(data)
                    self._send(number, data)
                else:
                    break
        self._send(number, b"")
        self._close(number)
        with suppress(ConnectionError):
            await channel.writer.wait_closed()

    def _close(self, number: int) -> None:
        if channel := self._channels.pop(number, None):
            channel.writer.close()
            channel.changed.set()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def _send(self, number: int, data: bytes, credit: int = 0) -> None:
        """The channels' windows bound what waits to be written, so this need not wait."""
        if not self._writer.is_closing():
            self._writer.write(_HEADER.pack(number, len(data), credit) + data)
