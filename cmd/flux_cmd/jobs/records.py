"""Reads what the KVS holds of one job."""

import errno
import math
from collections.abc import Iterator

from flux.core.handle import Flux
from flux.job._id import JobID
from flux.job.event import EventLogEvent, JobEventWatchFuture
from flux.job.list import job_list_id
from flux_cmd.framework.values import results_within
from flux_common.constants import FLUX_RPC_STREAMING

EXEC_LOG = "guest.exec.eventlog"
_STANDARD_LOGS = {"exec": EXEC_LOG, "output": "guest.output", "input": "guest.input"}


def _missing(handle: Flux, jobid: str, what: str) -> OSError:
    """The error for a key that is not there, which blames the job if that is missing too."""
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
    timeout: float = math.inf,
) -> Iterator[EventLogEvent]:
    """The events so far, or with ``follow`` all until the job ends, or until a ``TimeoutError``."""
    key = _STANDARD_LOGS.get(path, path)
    waitcreate = follow and (waitcreate or key in _STANDARD_LOGS.values())
    request = {"key": f"{JobID(jobid).kvs}.{key}", "watch": follow, "waitcreate": waitcreate}
    try:
        yield from results_within(JobEventWatchFuture(handle, request), timeout)
    except FileNotFoundError:
        raise _missing(handle, jobid, f"eventlog path {path}") from None
