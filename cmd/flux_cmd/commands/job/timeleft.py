import time
from typing import Annotated

from typer import Argument, Option

import flux
import flux.job
from flux.job.list import job_list_id
from flux_common import constants
from flux_common.formats.units import fsd

_NO_LIMIT = 0xFFFFFFFF


def main(
    jobid: Annotated[str | None, Argument(metavar="[JOBID]")] = None,
    human: Annotated[bool, Option("-H", "--human", help="Print a duration, such as 1.5h.")] = False,
) -> None:
    """Print the whole seconds left to a job, or to the job or instance that this runs in.

    Without a time limit, that is 4294967295.

    Example: test $(flux job timeleft) -gt 600 && ./one-more-round
    """
    handle = flux.Flux()
    seconds = _left_to(handle, flux.job.JobID(jobid)) if jobid else flux.job.timeleft(handle)
    if human:
        print("infinity" if seconds >= _NO_LIMIT else fsd(seconds))
    else:
        print(int(min(seconds, _NO_LIMIT)))


def _left_to(handle: flux.Flux, jobid: flux.job.JobID) -> float:
    job = job_list_id(handle, jobid, ["state", "expiration"]).get_job()
    if job["state"] & constants.FLUX_JOB_STATE_PENDING:
        raise ValueError(f"job {jobid} has not started")
    if job["state"] != constants.FLUX_JOB_STATE_RUN:
        return 0.0
    expiration: float = job.get("expiration", 0.0)
    return max(expiration - time.time(), 0.0) if expiration else _NO_LIMIT
