from typing import Annotated

from typer import Argument, Option

import flux
from flux_cmd.display.event_format import EventOptions
from flux_cmd.jobs.records import PATH_HELP, read_events


def main(
    jobid: Annotated[str, Argument(metavar="JOBID")],
    style: EventOptions,
    follow: Annotated[bool, Option("-F", "--follow", help="Go on until the job ends.")] = False,
    path: Annotated[str, Option("-p", "--path", metavar="PATH", help=PATH_HELP)] = "eventlog",
) -> None:
    """Print what has happened to a job.

    Example: flux job eventlog -H $(flux job last)
    """
    formatter = style.formatter()
    for event in read_events(flux.Flux(), jobid, path, follow):
        print(formatter.line(event), flush=follow)
