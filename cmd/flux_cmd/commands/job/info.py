from itertools import takewhile
from typing import Annotated

from typer import Argument, Option

import flux
from flux.job import JobID
from flux.job.kvslookup import JobInfoLookupRPC
from flux_cmd.display.terminal import shown_value, write_value
from flux_cmd.jobs.records import read_events, read_value


def main(
    jobid: Annotated[str, Argument(metavar="JOBID")],
    key: Annotated[str, Argument(metavar="KEY")],
    original: Annotated[
        bool, Option("-o", "--original", help="The jobspec as it was submitted.")
    ] = False,
    base: Annotated[
        bool, Option("-b", "--base", help="The jobspec or R without later updates.")
    ] = False,
) -> None:
    """Print one of a job's records: jobspec, R, eventlog, guest.exec.eventlog or guest.output.

    Example: flux job info $(flux job last) R
    """
    handle = flux.Flux()
    pieces = read_value(handle, jobid, key)
    if key not in ("jobspec", "R"):
        write_value(pieces)
        return
    text = b"".join(pieces).decode()
    # The jobspec is stored as it was submitted, and R as it is now.
    if key == "jobspec" and not (original or base):
        text = JobInfoLookupRPC(handle, JobID(jobid), [key], current=True).get()[key]
    elif key == "R" and base:
        names = [event.name for event in read_events(handle, jobid)]
        if "resource-update" in takewhile(lambda name: name != "alloc", reversed(names)):
            raise ValueError("--base is not supported once R has been updated")
    print(shown_value(text))
