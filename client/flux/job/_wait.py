"""Waiting for jobs to end."""

from typing import TYPE_CHECKING, Any, NamedTuple

from flux.core.handle import Flux
from flux.job._id import JobID
from flux.rpc import RPC
from flux_common.constants import FLUX_JOB_STATE_INACTIVE, FLUX_JOBID_ANY

if TYPE_CHECKING:
    from flux.job.info import JobInfo

RESULT_KEYS = (
    *("id", "result", "waitstatus", "t_submit", "t_run", "t_cleanup"),
    *("exception_occurred", "exception_type", "exception_note", "exception_severity"),
)


class JobWaitResult(NamedTuple):
    jobid: JobID
    success: bool
    errstr: bytes


class JobWaitFuture(RPC[Flux]):
    def _decode(self, payload: Any) -> list[Any]:
        text = payload["errstr"].encode(errors="surrogateescape")
        return [JobWaitResult(JobID(payload["id"]), payload["success"], text)]

    def get_status(self) -> JobWaitResult:
        result: JobWaitResult = self.get()
        return result


def wait_async(flux_handle: Flux, jobid: int = FLUX_JOBID_ANY) -> JobWaitFuture:
    return JobWaitFuture(flux_handle, "job-manager.wait", {"id": int(JobID(jobid))})


def wait_get_status(future: JobWaitFuture) -> JobWaitResult:
    return future.get_status()


def wait(flux_handle: Flux, jobid: int = FLUX_JOBID_ANY) -> JobWaitResult:
    """Wait for a job that was submitted as waitable, or for any. Each result is given once."""
    future = wait_async(flux_handle, jobid)
    try:
        return future.get_status()
    finally:
        future.cancel()  # Else, after Ctrl-C, this request would take the next call's result.


class JobResultFuture(RPC[Flux]):
    def get_dict(self) -> dict[str, Any]:
        job = self.get()["job"]
        return {key: job[key] for key in RESULT_KEYS if key in job}

    def get_info(self) -> "JobInfo":
        from flux.job.info import JobInfo

        return JobInfo(self.get()["job"])


def result_async(flux_handle: Flux, jobid: int, flags: int = 0) -> JobResultFuture:
    request = {"id": int(JobID(jobid)), "attrs": ["all"], "state": FLUX_JOB_STATE_INACTIVE}
    return JobResultFuture(flux_handle, "job-list.list-id", request)


def result(flux_handle: Flux, jobid: int, flags: int = 0) -> "JobInfo":
    """Wait for any job to become inactive. It may be asked any number of times."""
    return result_async(flux_handle, jobid, flags).get_info()
