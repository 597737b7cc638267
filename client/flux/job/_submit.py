"""Submitting one job."""

from typing import Any

from flux.core.handle import Flux
from flux.job._id import JobID
from flux.job._submission import prepare, requests
from flux.rpc import RPC
from flux_common import constants


class SubmitFuture(RPC[Flux]):
    def _decode(self, payload: Any) -> list[Any]:
        (answer,) = payload["ids"]
        return [JobID(answer) if isinstance(answer, int) else OSError(*answer)]

    def get_id(self) -> JobID:
        jobid: JobID = self.get()
        return jobid


def submit_async(
    flux_handle: Flux,
    jobspec: Any,
    urgency: int = constants.FLUX_JOB_URGENCY_DEFAULT,
    waitable: bool = False,
    debug: bool = False,
    pre_signed: bool = False,
    novalidate: bool = False,
) -> SubmitFuture:
    """Send a job, given as a ``JobspecV1`` or as JSON, without waiting for its id."""
    (payload,) = requests([prepare(jobspec, urgency, waitable, debug, pre_signed, novalidate)])
    return SubmitFuture(flux_handle, "job-manager.submit", payload)


def submit_get_id(future: SubmitFuture) -> JobID:
    return future.get_id()


def submit(
    flux_handle: Flux,
    jobspec: Any,
    urgency: int = constants.FLUX_JOB_URGENCY_DEFAULT,
    waitable: bool = False,
    debug: bool = False,
    pre_signed: bool = False,
) -> JobID:
    """Submit a job. Once its id is returned, it is stored."""
    return submit_async(flux_handle, jobspec, urgency, waitable, debug, pre_signed).get_id()
