import sys
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated, TextIO

from typer import Argument, Option

import flux
from flux.idset import IDset
from flux.job._submission import Submission
from flux_cmd.submission.bulk import Bulk
from flux_cmd.submission.options import CommandOptions, whole_jobspec

if TYPE_CHECKING:
    from flux_cmd.submission.progress import Progress

_MAX_COPIES = 10_000_000
_PLACEHOLDER = "{cc}"


def main(
    options: CommandOptions,
    command: Annotated[list[str] | None, Argument(metavar="COMMAND...")] = None,
    cc: Annotated[
        str | None,
        Option("--cc", metavar="IDSET", help="Submit a copy for each id, in {cc} and FLUX_JOB_CC."),
    ] = None,
    bcc: Annotated[
        str | None, Option("--bcc", metavar="IDSET", help="Like --cc, without FLUX_JOB_CC.")
    ] = None,
    wait: Annotated[bool, Option("--wait", help="Wait, and exit with the highest code.")] = False,
    wait_event: Annotated[
        str | None, Option("--wait-event", metavar="NAME", help="Wait for this event of each job.")
    ] = None,
    watch: Annotated[bool, Option("--watch", help="Wait, and show the jobs' output.")] = False,
    progress: Annotated[bool, Option("--progress", help="Show a progress bar.")] = False,
    jps: Annotated[
        bool, Option("--jps", help="Show jobs per second, as the bar always does.")
    ] = False,
    log: Annotated[str | None, Option("--log", metavar="FILE", help="Print to FILE.")] = None,
    log_stderr: Annotated[
        str | None, Option("--log-stderr", metavar="FILE", help="Print errors to FILE.")
    ] = None,
) -> int:
    """Queue a job, or many copies of it, and print the ids.

    Example: flux submit --cc=1-100 --wait --progress ./simulate --seed={cc}
    """
    if cc and bcc:
        raise ValueError("specify only one of --cc or --bcc")
    copies = IDset(cc or bcc or "0")
    if not 0 < len(copies) <= _MAX_COPIES:
        raise ValueError(f"--cc must name from 1 to {_MAX_COPIES} copies")
    if _PLACEHOLDER in f"{log}{log_stderr}":
        raise ValueError(f"{_PLACEHOLDER} is not supported in --log and --log-stderr")
    if cc or bcc:
        submissions = _copies(options, command or [], copies, numbered=bool(cc))
    else:
        submissions = iter([options.submission_of(command)])
    if options.dry_run:
        for submission in submissions:
            print(whole_jobspec(submission))
        return 0
    with ExitStack() as files:
        stdout = _open(files, log) or sys.stdout
        return Bulk(
            flux.Flux(),
            "clean" if watch else wait_event or ("clean" if wait else None),
            watch,
            options.label_io,
            options.quiet,
            options.verbose,
            _progress_bar(len(copies)) if progress else None,
            stdout,
            _open(files, log_stderr) or (stdout if log else sys.stderr),
        ).run(submissions)


def _copies(
    options: CommandOptions, command: list[str], copies: IDset, numbered: bool
) -> Iterator[Submission]:
    varies = _PLACEHOLDER in repr([command, vars(options)])
    shared = None if varies else options.submission_of(command)
    for number in map(str, copies):
        submission = shared or options.replacing(_PLACEHOLDER, number).submission_of(
            [word.replace(_PLACEHOLDER, number) for word in command]
        )
        yield submission._replace(overrides={"FLUX_JOB_CC": number}) if numbered else submission


def _open(files: ExitStack, path: str | None) -> TextIO | None:
    return files.enter_context(open(path, "w", errors="surrogateescape")) if path else None


def _progress_bar(total: int) -> "Progress | None":
    if not sys.stdout.isatty():
        print("flux: WARNING: stdout is not a tty. Ignoring --progress option", file=sys.stderr)
        return None
    from flux_cmd.submission.progress import Progress

    return Progress(total)
