import os
import sys

import flux
from flux.job._control import cancel
from flux.job.event import event_watch
from flux_cmd.jobs.attachment import Attachment
from flux_cmd.submission.nesting import InstanceOptions
from flux_cmd.submission.options import CONTEXT, submit_one, whole_jobspec
from flux_common.options import argument, option


def main(
    options: InstanceOptions,
    command: list[str] | None = argument("[COMMAND...]", None),
    background: bool = option(
        "--bg", "Print the id once the instance is ready, and leave it running."
    ),
) -> int:
    """Run a shell or a command in an instance of its own, and exit with its code.

    Example: flux alloc -N2 -t 1h
    """
    # A command whose output is redirected should not get a terminal's line ends.
    on_terminal = os.isatty(0) and (os.isatty(1) or not command) and not background
    if background and not command:
        options.broker_opts = [*(options.broker_opts or ()), "-Sbroker.rc2_none=1"]
    jobspec = options.alloc_jobspec(command or [], CONTEXT, on_terminal)
    submission = options.submission(jobspec)
    if options.dry_run:
        print(whole_jobspec(submission))
        return 0
    if not (command or background or on_terminal):
        raise ValueError("stdin is not a tty, so there can be no shell: give a command, or --bg")
    handle = flux.Flux()
    jobid = submit_one(handle, submission, hold=True)
    try:
        if options.verbose:
            print(f"jobid: {jobid}", file=sys.stderr)
        if not background:
            return Attachment(handle, jobid, options.label_io, options.verbose > 1).run()
        events = event_watch(handle, jobid)
        is_ready = any(event.name == "memo" and "uri" in event.context for event in events)
    except KeyboardInterrupt:
        # Otherwise the job would keep its nodes, and nobody would know of it.
        cancel(flux.Flux(), jobid, "interrupted by ctrl-C")
        raise
    if not is_ready:
        return Attachment(handle, jobid, read_only=True).run() or 1
    if not options.quiet:
        print(jobid)
    return 0
