"""``flux job attach``. It imports more than the other subcommands need, so it stands alone."""

from typing import Annotated

from typer import Argument, Option

import flux
from flux.job import JobID
from flux_cmd.jobs.attachment import Attachment
from flux_common.formats.idset import IDset


def attach(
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
        bool, Option("-r", "--read-only", help="Send neither input nor signals.")
    ] = False,
    stdin_ranks: Annotated[
        str | None,
        Option("-i", "--stdin-ranks", metavar="RANKS", help="Send input to these tasks."),
    ] = None,
    unbuffered: Annotated[
        bool, Option("-u", "--unbuffered", help="Send input as it comes, as is always done.")
    ] = False,
    tail: Annotated[
        str | None,
        Option("--tail", metavar="[NUM]", help="Of the output so far, show only NUM lines (10)."),
    ] = None,
    wait_event: Annotated[
        str | None,
        Option("-w", "--wait-event", metavar="NAME", help="Follow the job's events up to NAME."),
    ] = None,
    show_status: Annotated[
        bool, Option("--show-status", help="Show at once what the job is waiting for.")
    ] = False,
    verbose: Annotated[
        int, Option("-v", "--verbose", count=True, help="Show where the job runs.")
    ] = 0,
) -> int:
    """Show a job's output from its start, feed it input, and exit with its code.

    SIGTERM, SIGHUP, SIGALRM, SIGUSR1 and SIGUSR2 are passed on to the job. Two ctrl-C within two
    seconds cancel it, and ctrl-C followed by ctrl-Z leaves it running.

    Example: flux job attach $(flux job last)
    """
    if tail and not (tail.isdecimal() and len(tail) < 16):
        raise ValueError(f"--tail must be a number of lines, not {tail!r}")
    ranks = None if stdin_ranks in (None, "all") else str(IDset(stdin_ranks or ""))
    target = JobID(jobid)
    return Attachment(
        *(flux.Flux(), target, label_io, show_events, show_exec, quiet, read_only, ranks),
        tail=None if tail is None else int(tail or 10),
        last_event=wait_event,
        show_status=show_status,
        verbose=bool(verbose),
    ).run()
