import os
from typing import Annotated

from typer import Argument, Option

import flux
from flux_cmd.instance.broker_tree import broker_ranks
from flux_cmd.instance.remote import RemoteCommands
from flux_common.formats.idset import IDset
from flux_common.host.user_environment import user_environment


def main(
    command: Annotated[list[str], Argument(metavar="COMMAND...")],
    rank: Annotated[str, Option("-r", "--rank", metavar="IDSET", help="The ranks to use.")] = "all",
    exclude: Annotated[
        str, Option("-x", "--exclude", metavar="IDSET", help="The ranks to leave out.")
    ] = "",
    jobid: Annotated[
        str | None,
        Option("-j", "--jobid", metavar="JOBID", help="Use a job's nodes, numbered from 0."),
    ] = None,
    directory: Annotated[
        str | None,
        Option("-d", "--dir", metavar="DIR", help="Run there; 'none' is the broker's directory."),
    ] = None,
    label_io: Annotated[
        bool, Option("-l", "--label-io", help="Start lines with the rank.")
    ] = False,
    noinput: Annotated[bool, Option("-n", "--noinput", help="Send no standard input.")] = False,
    verbose: Annotated[bool, Option("-v", "--verbose", help="Tell of each step.")] = False,
    quiet: Annotated[bool, Option("-q", "--quiet", help="Do not list the failures.")] = False,
    background: Annotated[
        bool, Option("--bg", help="Print the pids and leave. Output goes to the brokers' logs.")
    ] = False,
    waitable: Annotated[
        bool, Option("--waitable", help="With --bg, keep the exit status for --attach.")
    ] = False,
    label: Annotated[
        str | None, Option("--label", metavar="LABEL", help="Name the process, for --attach.")
    ] = None,
    attach: Annotated[
        bool, Option("--attach", help="Follow the background process with this pid or label.")
    ] = False,
) -> int:
    """Run a command on every broker, or on some, without the scheduler.

    Each copy gets our standard input, SIGINT and SIGTERM. The exit code is the highest of theirs.

    Example: flux exec --label-io --rank=0-3 df /tmp
    """
    if waitable and not background:
        raise ValueError("--waitable can only be used with --bg")
    if attach and (background or label or directory or len(command) > 1):
        raise ValueError("--attach takes one pid or label, and none of --bg, --label and --dir")
    handle = flux.Flux()
    ranks = _targets(handle, jobid, rank, exclude)
    remote = RemoteCommands(handle, ranks, command[0], label_io, verbose, quiet)
    if attach:
        return remote.attach()
    environment = user_environment()
    environment.pop("FLUX_URI", None)
    request = {
        "command": command,
        "cwd": _working_directory(directory),
        "environment": environment,
        "label": label,
        # Lines of different ranks must not run into each other.
        "by_line": label_io or background or len(ranks) > 1,
    }
    if background:
        return remote.start_in_background({**request, "waitable": waitable})
    return remote.run(request, with_input=not noinput)


def _working_directory(directory: str | None) -> str:
    try:
        return "" if directory == "none" else os.path.abspath(directory or ".")
    except FileNotFoundError:
        raise ValueError("the working directory is gone; name another with --dir") from None


def _targets(handle: flux.Flux, jobid: str | None, wanted: str, excluded: str) -> list[int]:
    if jobid is None:
        ranks = {rank: rank for rank in broker_ranks(handle)}
    else:
        ranks = dict(enumerate(_ranks_of_job(handle, jobid)))
    every = IDset(ranks)
    chosen = every if wanted == "all" else IDset(wanted)
    if invalid := chosen - every:
        raise ValueError(f"One or more invalid --ranks specified: {invalid}")
    if not (chosen := chosen - (every if excluded == "all" else IDset(excluded))):
        raise ValueError("No targets specified")
    return [ranks[index] for index in chosen]


def _ranks_of_job(handle: flux.Flux, text: str) -> list[int]:
    from flux.job import JobID, get_job

    if (job := get_job(handle, JobID(text))) is None:
        raise ValueError(f"job {text} not found")
    if job["state"] != "RUN":
        raise ValueError(f"job {text} is not currently running")
    return list(IDset(job["ranks"]))
