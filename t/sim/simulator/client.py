"""A user's connection to one broker. Messages are encoded both ways, as on the real socket."""

import asyncio
import errno

from flux_broker.router import Port
from flux_common.protocol.wire import (
    ANY_RANK,
    CONTROL,
    EVENT,
    REQUEST,
    STREAMING,
    FrameReader,
    Message,
    error_response,
)


def _through_a_socket(message):
    frame = message.encode()
    return frame, Message.decode(FrameReader().feed(frame)[0])


class Client(Port):
    def __init__(self, world, loop, process, prefix=None):
        super().__init__()
        #: The payloads of the events that start with ``prefix``.
        self.events = []
        #: The topic of each request that has not had its last answer, and who waits for it.
        self.pending = {}
        self.process = process
        self._world = world
        self._loop = loop
        self._prefix = prefix
        self._last_tag = 0
        process.clients[self] = None
        process.broker.router.attach(self)

    async def rpc(self, topic, payload=None, rank=ANY_RANK):
        response = await self._request(topic, payload, rank, 0)[1].get()
        if response.errnum:
            raise response.error()
        return response.payload

    async def stream(self, topic, payload, on_item, rank=ANY_RANK):
        """Returns when the stream has ended well."""
        tag, responses = self._request(topic, payload, rank, STREAMING)
        while not (response := await responses.get()).errnum:
            on_item(response.payload)
            self._send(Message(CONTROL, "credit", 1, tag))
        if response.errnum != errno.ENODATA:
            raise response.error()

    def hung_up(self):
        self._loop.post(self._fail_all)

    def wants(self, topic):
        return self._prefix is not None and topic.startswith(self._prefix)

    def deliver(self, message):
        if self.process.alive:
            frame, copy = _through_a_socket(message)
            self._world.step(frame if not copy.errnum else b"")
            self._loop.post(self._receive, copy)

    def _request(self, topic, payload, rank, flags):
        tag = self._last_tag = self._last_tag + 1
        self.pending[tag] = (topic, flags, asyncio.Queue())
        self._send(Message(REQUEST, topic, payload, tag, rank, flags))
        if not self.process.alive:
            self.hung_up()
        return tag, self.pending[tag][2]

    def _send(self, message):
        self.process.loop.post(
            self.process.broker.router.receive, self, _through_a_socket(message)[1]
        )

    def _receive(self, message):
        if message.kind == EVENT:
            self.events.append(message.payload)
        elif message.tag not in self.pending:
            self._world.fail("a request is answered once", f"{message.payload} came after the end")
        else:
            _, streaming, responses = self.pending[message.tag]
            if message.errnum or not streaming:
                del self.pending[message.tag]
            responses.put_nowait(message)

    def _fail_all(self):
        for tag in list(self.pending):
            self._receive(error_response(tag, errno.ECONNRESET, "the broker has gone"))
