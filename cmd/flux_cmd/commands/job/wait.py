import os
from typing import Annotated

from typer import Argument, Option

import flux
from flux.core.handle import Flux
from flux.job import JobID
from flux.job._wait import wait
from flux_cmd.display.terminal import remark
from flux_cmd.framework import cli
from flux_common.constants import FLUX_JOBID_ANY

_CANNOT_WAIT = 2


def main(
    jobid: Annotated[str | None, Argument(metavar="[JOBID]")] = None,
    everything: Annotated[bool, Option("-a", "--all", help="Wait for all waitable jobs.")] = False,
    verbose: Annotated[
        bool, Option("-v", "--verbose", help="With --all, tell of the jobs that succeed too.")
    ] = False,
) -> int:
    """Collect the result of a job that was submitted with --flags=waitable.

    With no id, wait for any such job, and print its id. The exit code is 1 if the job failed, and
    2 if there is nothing to wait for.

    Example: flux job wait --all
    """
    if everything and jobid:
        raise ValueError("a job id cannot go with --all")
    handle = flux.Flux()
    if everything:
        return _wait_for_all(handle, verbose)
    try:
        result = wait(handle, FLUX_JOBID_ANY if jobid is None else JobID(jobid))
    except (OSError, ValueError) as error:
        cli.warn(error)
        return _CANNOT_WAIT
    if jobid is None:
        print(result.jobid)
    if not result.success:
        remark(f"flux-job: {os.fsdecode(result.errstr)}")
    return 0 if result.success else 1


def _wait_for_all(handle: Flux, verbose: bool) -> int:
    code = 0
    while True:
        try:
            result = wait(handle)
        except ChildProcessError:
            return code
        if not result.success:
            code = 1
            remark(f"{result.jobid}: {os.fsdecode(result.errstr)}")
        elif verbose:
            remark(f"{result.jobid}: job completed successfully")
