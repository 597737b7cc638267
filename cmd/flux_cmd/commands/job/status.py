from typing import Annotated

from typer import Argument, Option

import flux
from flux.job import JobID
from flux.job._wait import RESULT_KEYS
from flux_cmd.display.id_spelling import respelt_record
from flux_cmd.display.terminal import remark
from flux_cmd.jobs.control import pipelined, when_in_state
from flux_common.errors import describe
from flux_common.formats.eventlog import compact_json
from flux_common.formats.exit_status import exit_code


def main(
    jobids: Annotated[list[str], Argument(metavar="JOBID...")],
    exception_code: Annotated[
        int,
        Option(
            "-e",
            "--exception-exit-code",
            metavar="N",
            min=0,
            max=255,
            help="The code of a job that was ended by an exception and has none.",
        ),
    ] = 1,
    as_json: Annotated[bool, Option("-j", "--json", help="Print each result as JSON.")] = False,
    verbose: Annotated[
        int, Option("-v", "--verbose", count=True, help="Tell of failures; twice, of all jobs.")
    ] = 0,
) -> int:
    """Wait for jobs to end, and exit with the largest of their exit codes.

    Example: flux job status $(flux submit --cc=1-8 ./step.sh)
    """
    ids, handle, worst = {JobID(text): text for text in jobids}, flux.Flux(), 0
    for jobid, answer in pipelined(ids, lambda jobid: when_in_state(handle, jobid)):
        if isinstance(answer, OSError):
            unknown = isinstance(answer, FileNotFoundError)
            raise OSError(f"{ids[jobid]}: {'No such job' if unknown else describe(answer)}")
        job = answer["job"]
        code = exit_code(job.get("waitstatus", 0))
        fatal = job.get("exception_severity") == 0
        worst = max(worst, code or (exception_code if fatal else 0))
        if as_json:
            print(
                compact_json(respelt_record({key: job[key] for key in RESULT_KEYS if key in job}))
            )
        if verbose > (0 if code or fatal else 1):
            cause = f"exception type={job['exception_type']}" if fatal else None
            remark(f"flux-job: {jobid}: {cause or f'exited with exit code {code}'}")
    return worst
