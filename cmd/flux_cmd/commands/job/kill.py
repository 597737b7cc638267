from typing import Annotated

from typer import Argument

import flux
from flux.job import JobID
from flux.job._control import kill_async
from flux_cmd.framework.values import parse_signal
from flux_cmd.jobs.control import Signal, act_on


def main(
    jobids: Annotated[list[str], Argument(metavar="JOBID...")], signal: Signal = "SIGTERM"
) -> int:
    """Send a signal, by default SIGTERM, to all the tasks of running jobs.

    Example: flux job kill -s USR1 $(flux job last)
    """
    ids, number, handle = [JobID(text) for text in jobids], parse_signal(signal), flux.Flux()
    return 1 if act_on(ids, lambda jobid: kill_async(handle, jobid, number), "kill") else 0
