import sys

import flux
from flux_cmd.jobs.attachment import Attachment
from flux_cmd.submission.options import RunOptions, check_event, submit_one, whole_jobspec
from flux_common.formats.idset import IDset
from flux_common.options import argument, option


def main(
    options: RunOptions,
    command: list[str] | None = argument("COMMAND...", None),
    wait_event: str | None = option("--wait-event=NAME", "Follow the job's events up to NAME."),
) -> int:
    """Run a job, with its input and output here, and exit with its code.

    --input may also name the task ranks that get our standard input.

    Example: flux run -N2 -n4 hostname
    """
    check_event(wait_event)
    stdin_ranks = _as_ranks(options.input)
    if stdin_ranks or options.input == "all":
        options.input = None
    submission = options.submission_of(command)
    if options.dry_run:
        print(whole_jobspec(submission))
        return 0
    handle = flux.Flux()
    jobid = submit_one(handle, submission, hold=True)
    if options.verbose:
        print(f"jobid: {jobid}", file=sys.stderr)
    return Attachment(
        handle,
        jobid,
        options.label_io,
        show_events=options.verbose > 1,
        show_exec=options.verbose > 2,
        quiet=options.quiet,
        stdin_ranks=stdin_ranks,
        last_event=wait_event,
    ).run()


def _as_ranks(text: str | None) -> str | None:
    try:
        return str(IDset(text or "")) or None
    except ValueError:
        return None
