"""How long this program may still run."""

import json
import os
import time

from flux.core.handle import Flux
from flux.job._id import JobID
from flux.job.kvslookup import StoredText


def timeleft(flux_handle: Flux | None = None) -> float:
    """The seconds until the enclosing job, or the job that is this instance, runs out of time.

    Infinity if there is no limit.
    """
    handle = flux_handle or Flux()
    jobid = os.environ.get("FLUX_JOB_ID")
    expiration: float | None
    if jobid is None:
        resources = json.loads(StoredText(handle, "resource.R").text())
        expiration = resources["execution"].get("expiration")
    else:
        request = {"id": int(JobID(jobid)), "attrs": ["expiration"]}
        expiration = handle.rpc("job-list.list-id", request).get()["job"].get("expiration")
    return max(expiration - time.time(), 0.0) if expiration else float("inf")
