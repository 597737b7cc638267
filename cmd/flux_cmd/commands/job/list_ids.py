import json
from typing import Annotated

from typer import Argument, Option

import flux
from flux.job import JobID
from flux.job.list import JobList
from flux_cmd.display.id_spelling import respelt_record
from flux_cmd.jobs.control import pipelined, when_in_state
from flux_common.errors import describe


def main(
    jobids: Annotated[list[str], Argument(metavar="JOBID...")],
    wait_state: Annotated[
        str, Option("-W", "--wait-state", metavar="STATE", help="First wait for this state.")
    ] = "depend",
) -> None:
    """Print the raw attributes of some jobs (RFC 43), one JSON object to a line.

    Example: flux job list-ids -W inactive $(flux job last) | jq .result
    """
    state = JobList.STATES.get(wait_state.lower(), 0)
    if state.bit_count() != 1:
        raise ValueError(f"Invalid state {wait_state} specified")
    ids, handle = [JobID(text) for text in jobids], flux.Flux()
    for jobid, answer in pipelined(ids, lambda jobid: when_in_state(handle, jobid, state)):
        if isinstance(answer, OSError):
            raise OSError(answer.errno, f"{jobid}: {describe(answer)}")
        print(json.dumps(respelt_record(answer["job"])), flush=True)
