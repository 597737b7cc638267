from typing import Annotated

from typer import Argument, Option

import flux
from flux.job._submission import MAX_SUBMISSION
from flux.job._submit import submit
from flux_cmd.framework.values import parse_urgency, split_commas
from flux_common.host.reading import read_document


def main(
    path: Annotated[str, Argument(metavar="[JOBSPEC]")] = "-",
    urgency: Annotated[
        str, Option("-u", "--urgency", metavar="N", help="0 to 31, hold, default or expedite.")
    ] = "default",
    flags: Annotated[
        list[str] | None, Option("-f", "--flags", metavar="FLAG,...", help="waitable, debug.")
    ] = None,
) -> None:
    """Submit a jobspec in JSON, from a file or standard input, and print the job's id.

    Example: flux submit --dry-run hostname | flux job submit
    """
    names, level = set(split_commas(flags)), parse_urgency(urgency)
    for name in sorted(names - {"waitable", "debug"}):
        raise ValueError(f"the flag {name} is not supported: use waitable or debug")
    jobspec = read_document(path, MAX_SUBMISSION)
    print(submit(flux.Flux(), jobspec, level, "waitable" in names, "debug" in names))
