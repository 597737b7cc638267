"""Reads what the KVS holds of one job."""

import errno
import time
from collections.abc import Iterator

from flux.core.handle import Flux
from flux.job._id import JobID
from flux.job.event import EventLogEvent, JobEventWatchFuture
from flux.job.list import job_list_id
from flux_common.constants import FLUX_RPC_STREAMING
from flux_common.formats.units import parse_fsd

PATH_HELP = "Another log of the job's: exec, output, input, or a key."
EXEC_LOG = "guest.exec.eventlog"
_STANDARD_LOGS = {"exec": EXEC_LOG, "output": "guest.output", "input": "guest.input"}


def deadline_after(duration: str | None) -> float | None:
    seconds = parse_fsd(duration or "inf")
    return None if seconds == float("inf") else time.monotonic() + seconds


def _missing(handle: Flux, jobid: str, what: str) -> OSError:
    try:
        job_list_id(handle, JobID(jobid), []).get()
    except FileNotFoundError:
        what = f"job {jobid}"
    return OSError(errno.ENOENT, f"{what} not found")


def read_value(handle: Flux, jobid: str, key: str) -> Iterator[bytes]:
    """The value of one of the job's keys, in pieces."""
    request = {"key": f"{JobID(jobid).kvs}.{key}"}
    try:
        for response in handle.rpc("kvs.read", request, flags=FLUX_RPC_STREAMING)._stream():
            yield from (data for _, _, data in response["changes"])
    except FileNotFoundError:
        raise _missing(handle, jobid, f"{key}: key") from None


def read_events(
    handle: Flux,
    jobid: str,
    path: str = "eventlog",
    follow: bool = False,
    waitcreate: bool = False,
    deadline: float | None = None,
) -> Iterator[EventLogEvent]:
    """The events so far, or with ``follow`` all until the job ends, or until a ``TimeoutError``."""
    key = _STANDARD_LOGS.get(path, path)
    waitcreate = follow and (waitcreate or key in _STANDARD_LOGS.values())
    request = {"key": f"{JobID(jobid).kvs}.{key}", "watch": follow, "waitcreate": waitcreate}
    events = JobEventWatchFuture(handle, request)
    try:
        while True:
            events.wait_for(-1 if deadline is None else max(deadline - time.monotonic(), 0))
            if (event := events.get_event()) is None:
                return
            yield event
    except FileNotFoundError:
        raise _missing(handle, jobid, f"eventlog path {path}") from None
    finally:
        events.cancel()
