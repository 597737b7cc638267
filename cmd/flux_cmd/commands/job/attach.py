from typing import Annotated

from typer import Argument, Option

import flux
from flux.idset import IDset
from flux.job import JobID
from flux_cmd.attachment import Attachment


def main(
    jobid: Annotated[str, Argument(metavar="JOBID")],
    label_io: Annotated[
        bool, Option("-l", "--label-io", help="Start lines with the task's rank.")
    ] = False,
    show_events: Annotated[
        bool, Option("-E", "--show-events", help="Show the job's events.")
    ] = False,
    show_exec: Annotated[bool, Option("-X", "--show-exec", help="Show the exec events.")] = False,
    quiet: Annotated[
        bool, Option("-q", "--quiet", help="Do not tell of redirected output.")
    ] = False,
    read_only: Annotated[
        bool, Option("--read-only", help="Send neither input nor signals.")
    ] = False,
    stdin_ranks: Annotated[
        str | None,
        Option("-i", "--stdin-ranks", metavar="RANKS", help="Send input to these tasks."),
    ] = None,
    unbuffered: Annotated[
        bool, Option("-u", "--unbuffered", help="Send input as it comes, as is always done.")
    ] = False,
) -> int:
    """Show a job's output from its start, feed it input, and exit with its code.

    Example: flux job attach $(flux job last)
    """
    ranks = None if stdin_ranks in (None, "all") else str(IDset(stdin_ranks or ""))
    target = JobID(jobid)
    return Attachment(
        flux.Flux(), target, label_io, show_events, show_exec, quiet, read_only, ranks
    ).run()
