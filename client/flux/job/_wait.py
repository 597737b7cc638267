"""Collecting the results of waitable jobs."""

from typing import Any, NamedTuple

from flux.constants import FLUX_JOBID_ANY
from flux.core.handle import Flux
from flux.job._id import JobID
from flux.rpc import RPC


class JobWaitResult(NamedTuple):
    jobid: JobID
    success: bool
    errstr: bytes


class JobWaitFuture(RPC):
    def _decode(self, payload: Any) -> list[Any]:
        text = payload["errstr"].encode(errors="surrogateescape")
        return [JobWaitResult(JobID(payload["id"]), payload["success"], text)]

    def get_status(self) -> JobWaitResult:
        result: JobWaitResult = self.get()
        return result


def wait_async(flux_handle: Flux, jobid: int = FLUX_JOBID_ANY) -> JobWaitFuture:
    return JobWaitFuture(flux_handle, "job-manager.wait", {"id": int(jobid)})


def wait_get_status(future: JobWaitFuture) -> JobWaitResult:
    return future.get_status()


def wait(flux_handle: Flux, jobid: int = FLUX_JOBID_ANY) -> JobWaitResult:
    """Wait for a job that was submitted as waitable, or for any. Each result is given once."""
    return wait_async(flux_handle, jobid).get_status()
