"""Flux for asyncio: ``await`` submissions and results, and ``async for`` over what happens.

    async with flux.aio.connect() as handle:
        jobid = await handle.submit(jobspec)
        async for stream, line in handle.output(jobid):
            print(line)
        print((await handle.result(jobid)).returncode)

It runs in the caller's own loop. Underneath are the futures of the blocking handle, whose
connection the loop drives. A task that is cancelled cancels the request that it
waits for, but not the job. If the broker is lost, everything that waits raises ``OSError``.

While the broker is not reading from this handle, tasks that make a request wait in line.
"""

import asyncio
import errno
from collections.abc import AsyncGenerator, Generator, Mapping
from typing import Any, TypeVar

import flux.core.handle
from flux import job
from flux.core._session import too_much_unread
from flux.future import Future
from flux.job.journal import JournalEvent, JournalStream
from flux.kvs import KVSChange, KVSTxn
from flux.kvs._changes import ChangeDecoder, decode_value
from flux.kvs._requests import ChangeStream
from flux.message import Message
from flux_common.constants import (
    FLUX_JOB_URGENCY_DEFAULT,
    FLUX_JOBID_ANY,
    FLUX_NODEID_ANY,
    FLUX_RPC_STREAMING,
)
from flux_common.errors import plain
from flux_common.protocol import wire

__all__ = ["Flux", "Subscription", "connect"]

F = TypeVar("F", bound=Future)


async def _ready(future: F) -> F:
    if not future._results:
        arrived = asyncio.Event()
        future._on_results = arrived.set
        try:
            await arrived.wait()
        except asyncio.CancelledError:
            future.cancel()
            raise
    return future


async def _each(stream: Future) -> AsyncGenerator[Any, None]:
    try:
        while True:
            item = (await _ready(stream))._next(autoreset=False)
            if item is None and isinstance(stream._results[0], OSError):
                return
            stream.reset()
            yield item
    finally:
        stream.cancel()


class Subscription:
    """Yields each event that is published, until ``close`` or the end of its ``with`` block."""

    def __init__(self, owner: "Flux", topic: str) -> None:
        self._owner = owner
        self._topic = topic
        self._events = Future(owner._handle)
        self._one_reader = asyncio.Lock()
        self._unread_bytes = 0

    def __aiter__(self) -> "Subscription":
        return self

    async def __anext__(self) -> Message:
        async with self._one_reader:
            event: Message | None = (await _ready(self._events))._next()
        if event is None:
            raise StopAsyncIteration
        self._unread_bytes -= event._size
        return event

    def close(self) -> None:
        self._end(plain(errno.ENODATA))

    def _put(self, event: Message) -> None:
        if self._unread_bytes > wire.MAX_BACKLOG:
            self._end(too_much_unread(f"the events of the subscription to {self._topic!r}"))
        else:
            self._unread_bytes += event._size
            self._events._fulfill(event)

    def _end(self, error: OSError) -> None:
        if self in self._owner._subscriptions:
            self._owner._subscriptions.remove(self)
            self._events._fulfill(error)
            self._owner._handle.rpc("event.unsubscribe", {"topic": self._topic})

    def __enter__(self) -> "Subscription":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Flux:
    """What ``connect`` gives. Any number of tasks of its loop may share it."""

    def __init__(self, handle: flux.core.handle.Flux) -> None:
        self._handle = handle
        self._loop = asyncio.get_running_loop()
        self._connection = connection = handle._connection
        self._descriptor = connection.fileno()
        self._subscriptions: list[Subscription] = []
        #: The requests of ``wait`` calls that were cancelled. Each may still receive a result.
        self._cancelled_waits: list[job.JobWaitFuture] = []
        self._writable = asyncio.Event()
        self._one_writer = asyncio.Lock()
        self._waiting_writers = 0
        connection.session.on_message = self._on_message
        connection.session.on_failure = self._on_failure
        connection.on_full = lambda: self._loop.add_writer(self._descriptor, self._on_writable)
        self._loop.add_reader(self._descriptor, connection.exchange)

    def close(self) -> None:
        """Hang up. What still waits raises ``OSError``. Jobs go on."""
        self._handle.close()

    async def __aenter__(self) -> "Flux":
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def _on_writable(self) -> None:
        self._loop.remove_writer(self._descriptor)
        self._connection.exchange()
        self._writable.set()

    async def _wait_until_writable(self) -> None:
        """Wait until the socket has taken all that was written, by earlier tasks too."""
        connection = self._connection
        if not (connection.unsent or self._waiting_writers):
            return
        self._waiting_writers += 1
        try:
            async with self._one_writer:
                while connection.unsent and not connection.session.error:
                    self._writable.clear()
                    await self._writable.wait()
        finally:
            self._waiting_writers -= 1

    def _on_failure(self, error: OSError) -> None:
        if not self._loop.is_closed():
            self._writable.set()
            self._loop.remove_reader(self._descriptor)
            self._loop.remove_writer(self._descriptor)
        subscriptions, self._subscriptions = self._subscriptions, []
        for subscription in subscriptions:
            subscription._events._fulfill(error)

    def _on_message(self, received: wire.Message, size: int) -> None:
        for subscription in list(self._subscriptions):
            if received.kind == wire.EVENT and received.topic.startswith(subscription._topic):
                subscription._put(Message._received(received, size))

    # Requests and events

    async def rpc(self, topic: str, payload: Any = None, nodeid: int = FLUX_NODEID_ANY) -> Any:
        await self._wait_until_writable()
        return (await _ready(self._handle.rpc(topic, payload, nodeid))).get()

    def stream(
        self, topic: str, payload: Any = None, nodeid: int = FLUX_NODEID_ANY
    ) -> AsyncGenerator[Any, None]:
        """The responses to a streaming request."""
        return _each(self._handle.rpc(topic, payload, nodeid, FLUX_RPC_STREAMING))

    async def attr_get(self, name: str) -> str:
        return str((await self.rpc("attr.get", {"name": name}))["value"])

    async def publish(self, topic: str, payload: Any = None) -> None:
        await self.rpc("event.publish", {"topic": topic, "payload": payload}, 0)

    async def subscribe(self, topic: str) -> Subscription:
        """The events whose topics start with ``topic``. Up to 64 MiB are kept until read."""
        self._subscriptions.append(subscription := Subscription(self, topic))
        try:
            await self.rpc("event.subscribe", {"topic": topic})
        except BaseException:
            subscription.close()
            raise
        return subscription

    # Jobs

    async def submit(
        self, jobspec: Any, urgency: int = FLUX_JOB_URGENCY_DEFAULT, waitable: bool = False
    ) -> job.JobID:
        """Returns once the job is stored."""
        await self._wait_until_writable()
        return (await _ready(job.submit_async(self._handle, jobspec, urgency, waitable))).get_id()

    async def result(self, jobid: int) -> job.JobInfo:
        """Wait for a job to become inactive."""
        await self._wait_until_writable()
        return (await _ready(job.result_async(self._handle, jobid))).get_info()

    async def run(self, jobspec: Any, urgency: int = FLUX_JOB_URGENCY_DEFAULT) -> job.JobInfo:
        """Submit a job, and wait for its result."""
        return await self.result(await self.submit(jobspec, urgency))

    async def wait(self, jobid: int = FLUX_JOBID_ANY) -> job.JobWaitResult:
        """As ``flux.job.wait``: collect a waitable job, or any."""
        wanted = job.JobID(jobid)
        await self._wait_until_writable()
        while not all(future._results for future in self._cancelled_waits):
            await self.rpc("job-manager.ping")  # Its earlier responses arrive before this one.
        self._cancelled_waits = [
            future for future in self._cancelled_waits if not future.error_string()
        ]
        for future in self._cancelled_waits:
            if wanted in (FLUX_JOBID_ANY, future.get_status().jobid):
                self._cancelled_waits.remove(future)
                return future.get_status()
        future = job.wait_async(self._handle, wanted)
        try:
            return (await _ready(future)).get_status()
        except asyncio.CancelledError:
            self._cancelled_waits.append(future)
            raise

    async def cancel(self, jobid: int, reason: str | None = None) -> None:
        await self._wait_until_writable()
        (await _ready(job.cancel_async(self._handle, jobid, reason))).get()

    async def kill(self, jobid: int, signum: int | None = None) -> None:
        await self._wait_until_writable()
        (await _ready(job.kill_async(self._handle, jobid, signum))).get()

    async def jobs(self, **filters: Any) -> list[job.JobInfo]:
        """List jobs. The arguments are those of ``flux.job.job_list``."""
        await self._wait_until_writable()
        return (await _ready(job.job_list(self._handle, **filters))).get_jobinfos()

    def events(
        self, jobid: int, eventlog: str = "eventlog"
    ) -> AsyncGenerator[job.EventLogEvent, None]:
        """All the events of a job, from its first, until it is over."""
        return _each(job.event_watch_async(self._handle, jobid, eventlog))

    def output(self, jobid: int, labelio: bool = False) -> AsyncGenerator[tuple[str, str], None]:
        """A job's output, as pairs of ``stdout`` or ``stderr`` and a line without its end."""
        return _each(job.output_watch_lines_async(self._handle, jobid, labelio))

    def journal(self, full: bool = True, since: float = 0.0) -> AsyncGenerator[JournalEvent, None]:
        """The events of all jobs, as ``flux.job.JournalConsumer`` gives them."""
        return _each(JournalStream(self._handle, full, since, sentinel=False))

    # The KVS

    async def kvs_get(self, key: str, namespace: str | None = None) -> Any:
        await self._wait_until_writable()
        stream = ChangeStream(self._handle, ChangeDecoder(key, namespace, watch=False))
        return decode_value((await _ready(stream)).first_value())

    async def kvs_put(self, values: Mapping[str, Any], namespace: str | None = None) -> int:
        """Store all the values in one commit, and return its version."""
        await self._wait_until_writable()
        transaction = KVSTxn(self._handle, namespace=namespace)
        for key, value in values.items():
            transaction.put(key, value)
        return int((await _ready(transaction.commit_async())).get())

    def kvs_watch(
        self, key: str, from_version: int | None = None, namespace: str | None = None
    ) -> AsyncGenerator[KVSChange, None]:
        """A key's value and each later change; or only each change after ``from_version``."""
        decoder = ChangeDecoder(key, namespace, from_version, waitcreate=True)
        return _each(ChangeStream(self._handle, decoder))


class _Connecting:
    def __init__(self, url: str | bytes | None) -> None:
        self._url = url

    def __await__(self) -> Generator[Any, None, Flux]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Flux:
        # Connecting may take long, over ssh above all.
        self._flux = Flux(await asyncio.to_thread(flux.core.handle.Flux, self._url))
        return self._flux

    async def __aexit__(self, *_: object) -> None:
        self._flux.close()


def connect(url: str | bytes | None = None) -> _Connecting:
    """Connect as ``flux.Flux`` does. Use it with ``await``, or with ``async with``."""
    return _Connecting(url)
