"""The tunnel of flux proxy, with both of its ends in one process, on real sockets."""

import asyncio
import random
import socket
from contextlib import asynccontextmanager

import pytest

from flux_cmd.instance.tunnel import Tunnel

FLOOD = random.Random(1).randbytes(16 << 20)
#: Far more than a window and the sockets' buffers, and far less than the flood.
BOUND = 6 << 20


@asynccontextmanager
async def tunnel(directory):
    """Gives a function that connects through it, and returns the client's and the broker's end."""
    accepted, writers = asyncio.Queue(), []
    ours, theirs = [await asyncio.open_connection(sock=end) for end in socket.socketpair()]
    proxy, relay = Tunnel(*ours), Tunnel(*theirs)

    async def connect():
        client = await asyncio.open_unix_connection(directory / "proxy")
        client[1].write(b"!")
        broker = await accepted.get()
        writers.extend([client[1], broker[1]])
        assert await broker[0].readexactly(1) == b"!"
        return client, broker

    servers = [
        await asyncio.start_unix_server(lambda *ends: accepted.put_nowait(ends), directory / "b"),
        await asyncio.start_unix_server(proxy.accept, directory / "proxy"),
    ]
    serving = asyncio.gather(proxy.serve_clients(), relay.serve_broker(str(directory / "b")))
    yield connect
    for closing in (*writers, ours[1], theirs[1], *servers):
        closing.close()
    await serving


@pytest.mark.parametrize("unread", ["broker", "client"])
def test_a_connection_that_is_not_read_holds_up_no_other(tmp_path_factory, unread):
    async def story():
        async with tunnel(tmp_path_factory.mktemp("tunnel")) as connect:
            ends = await connect()
            (_, flooder), (paused, _) = ends if unread == "broker" else reversed(ends)
            client, broker = await connect()
            flooder.write(FLOOD)
            # These take many more turns of the loop than the whole flood would need.
            for _ in range(1000):
                for (_, writer), (reader, _) in ((client, broker), (broker, client)):
                    writer.write(b"ping")
                    assert await reader.readexactly(4) == b"ping"
            assert len(FLOOD) - flooder.transport.get_write_buffer_size() < BOUND
            flooder.close()
            assert await paused.read() == FLOOD

    asyncio.run(asyncio.wait_for(story(), 60))


def test_a_client_that_leaves_without_reading_is_closed_at_the_broker(tmp_path_factory):
    async def story():
        async with tunnel(tmp_path_factory.mktemp("tunnel")) as connect:
            (from_broker, client), (_, broker) = await connect()
            broker.write(FLOOD)
            await from_broker.readexactly(1)
            client.close()
            with pytest.raises(ConnectionError):
                await broker.drain()

    asyncio.run(asyncio.wait_for(story(), 60))
