"""``flux job attach``. It imports more than the other subcommands need, so it stands alone."""

import flux
from flux.job import JobID
from flux_cmd.jobs.attachment import Attachment
from flux_common.formats.idset import IDset
from flux_common.options import argument, option


def attach(
    jobid: str = argument("JOBID"),
    label_io: bool = option("-l --label-io", "Start lines with the task's rank."),
    show_events: bool = option("-E --show-events", "Show the job's events."),
    show_exec: bool = option("-X --show-exec", "Show the exec events."),
    quiet: bool = option("-q --quiet", "Do not tell of redirected output."),
    read_only: bool = option("-r --read-only", "Send neither input nor signals."),
    stdin_ranks: str | None = option("-i --stdin-ranks=RANKS", "Send input to these tasks."),
    unbuffered: bool = option("-u --unbuffered", "Send input as it comes, as is always done."),
    tail: str | None = option("--tail=[NUM]", "Of the output so far, show only NUM lines (10)."),
    wait_event: str | None = option("-w --wait-event=NAME", "Follow the job's events up to NAME."),
    show_status: bool = option("--show-status", "Show at once what the job is waiting for."),
    verbose: int = option("-v --verbose", "Show where the job runs."),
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
