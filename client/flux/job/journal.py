"""The events of all jobs, as one stream."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from flux.core.handle import Flux
from flux.job._id import JobID
from flux.job.event import EventLogEvent, event_of
from flux.rpc import RPC
from flux_common.constants import FLUX_RPC_STREAMING


class JournalEvent(EventLogEvent):
    """An event with its ``jobid``.

    ``submit`` also has the ``jobspec``, less the environment, and ``alloc`` has ``R``.
    """

    def __init__(
        self,
        jobid: int,
        event: str | Mapping[str, Any],
        jobspec: dict[str, Any] | None = None,
        R: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(event)
        self.jobid = jobid if jobid < 0 else JobID(jobid)
        self.jobspec = jobspec
        self.R = R

    def is_empty(self) -> bool:
        """Whether this is the sentinel, which stands between the past and the present."""
        return self.jobid < 0

    def __str__(self) -> str:
        if self.is_empty():
            return "-1: End of historical data stream"
        return f"{self.jobid}: {self.timestamp:.5f} {self.name} {self.context_string}".rstrip()


def _events(job: dict[str, Any]) -> Iterator[JournalEvent]:
    for timestamp, name, context in job["events"]:
        jobspec = json.loads(job["jobspec"]) if name == "submit" and "jobspec" in job else None
        resources = json.loads(job["R"]) if name == "alloc" and "R" in job else None
        yield JournalEvent(job["id"], event_of(timestamp, name, context), jobspec, resources)


class JournalStream(RPC[Flux]):
    """Past events arrive a job at a time, so they are first gathered and sorted by time."""

    def __init__(self, flux_handle: Flux, full: bool, since: float, sentinel: bool) -> None:
        self._past: list[JournalEvent] | None = []
        self._sentinel = sentinel
        request = {"full": bool(full), "since": float(since)}
        super().__init__(flux_handle, "job-manager.journal", request, flags=FLUX_RPC_STREAMING)

    def _decode(self, payload: Any) -> list[Any]:
        events = [event for job in payload["jobs"] for event in _events(job)]
        if self._past is None:
            return events
        self._past += events
        if not payload.get("sentinel"):
            return []
        events, self._past = sorted(self._past, key=lambda event: event.timestamp), None
        if self._sentinel:
            events.append(JournalEvent(-1, event_of(time.time(), "", None)))
        return events


class JournalConsumer:
    """Reads the events of all jobs in the order of time, each once, however slowly it is read.

    With ``full``, it begins with the stored events that are later than ``since``. A timestamp is a
    cursor: to resume, pass that of the last event that you have handled. If a job with
    an event after the cursor has been purged, ``poll`` raises ``OSError`` with ``ESTALE``. So it
    does for a reader that has fallen far behind the purging. Without ``since``, the past is that
    of the jobs which are stored at the start.
    """

    def __init__(
        self,
        flux_handle: Flux,
        full: bool = True,
        since: float = 0.0,
        include_sentinel: bool = False,
    ) -> None:
        self.handle = flux_handle
        self.full = full
        self.since = since
        self.include_sentinel = include_sentinel
        self._stream: JournalStream | None = None
        self._callback: Callable[[JournalEvent | None], object] | None = None

    def start(self) -> "JournalConsumer":
        if self._stream:
            self._stream.cancel(stop=True)
        self._stream = JournalStream(self.handle, self.full, self.since, self.include_sentinel)
        if self._callback:
            self._stream.then(self._call_back)
        return self

    def stop(self) -> None:
        """End the stream. The events that are on their way still come, and then None."""
        if self._stream:
            self._stream.cancel()

    def poll(self, timeout: float = -1.0) -> JournalEvent | None:
        """The next event, or None at the end. Raises ``TimeoutError`` after so many seconds."""
        if not self._stream:
            raise RuntimeError("poll() called before start()")
        event: JournalEvent | None = self._stream.wait_for(timeout)._next()
        return event

    def set_callback(
        self, event_cb: Callable[..., object], *args: Any, **kwargs: Any
    ) -> "JournalConsumer":
        """Have the reactor call ``event_cb(event, *args, **kwargs)`` with what ``poll`` gives."""
        self._callback = lambda event: event_cb(event, *args, **kwargs)
        if self._stream:
            self._stream.then(self._call_back)
        return self

    def _call_back(self, stream: JournalStream) -> None:
        if self._callback:
            self._callback(stream._next())
