"""The time limit of the Flux job that a ``flux join`` runs as. Both functions block."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

import flux

_PATIENCE_SECONDS = 10.0


def seconds_left(environment: Mapping[str, str]) -> float | None:
    """None if this is no job. The variables may be stale, and then nothing is known either."""
    if "FLUX_JOB_ID" not in environment or "FLUX_URI" not in environment:
        return None
    from flux.job import JobID, job_list_id
    from flux.job.kvslookup import _batch_end

    with suppress(OSError, ValueError), flux.Flux(environment["FLUX_URI"]) as parent:
        asked = job_list_id(parent, JobID(environment["FLUX_JOB_ID"]), ["expiration"])
        expiration = asked.wait_for(_PATIENCE_SECONDS).get()["job"].get("expiration", 0)
        return min(_until(expiration), _until(_batch_end(parent, _PATIENCE_SECONDS) or 0))
    return None


def follow(environment: Mapping[str, str], on_change: Callable[[float], None]) -> None:
    from flux.job import JobID, event_watch
    from flux.job.kvslookup import _batch_end

    # A parent that is going away is about to end us too.
    with suppress(OSError), flux.Flux(environment["FLUX_URI"]) as parent:
        for event in event_watch(parent, JobID(environment["FLUX_JOB_ID"])):
            if event.name == "resource-update" and "expiration" in event.context:
                ends = event.context["expiration"], _batch_end(parent, _PATIENCE_SECONDS) or 0
                on_change(min(map(_until, ends)))


def _until(expiration: float) -> float:
    return (expiration or math.inf) - time.time()
