from typing import Annotated

from typer import Argument, Option

import flux
from flux.job import JobID
from flux_cmd.framework import cli
from flux_cmd.framework.values import parse_count
from flux_common.formats.units import parse_fsd


def main(
    jobids: Annotated[list[str] | None, Argument(metavar="[JOBID]...")] = None,
    age_limit: Annotated[
        str | None, Option("--age-limit", metavar="FSD", help="Those that ended longer ago.")
    ] = None,
    num_limit: Annotated[
        str | None, Option("--num-limit", metavar="COUNT", help="All but the latest COUNT.")
    ] = None,
    force: Annotated[bool, Option("-f", "--force", help="Do it. Else only count.")] = False,
) -> int:
    """Delete the records and output of inactive jobs, and free their disk space.

    A job is left alone while it is being read, or while a job that depends on it still waits.

    Example: flux job purge --force --age-limit=7d
    """
    if jobids and (age_limit or num_limit):
        raise ValueError("give job ids or limits, but not both")
    request = {
        "ids": [int(JobID(text)) for text in jobids or ()],
        "age_limit": None if age_limit is None else parse_fsd(age_limit),
        "num_limit": parse_count("--num-limit", num_limit),
        "force": force,
    }
    reply = flux.Flux().rpc("job-manager.purge", request).get()
    count, inactive = reply["count"], reply["inactive"]
    if force:
        print(f"purged {count} inactive jobs, {inactive - count} remaining")
    else:
        print(f"use --force to purge {count} of {inactive} inactive jobs")
    if held := reply["held"]:
        why = "they are being read, or a waiting job depends on them"
        cli.warn(f"{held} jobs were not purged: {why}", "ERROR" if jobids else "WARNING")
    return int(bool(held and jobids))
