from typing import Annotated

from typer import Argument, Option

import flux
from flux.job import JobID
from flux_cmd.display.terminal import remark
from flux_cmd.framework.values import parse_urgency
from flux_common import constants
from flux_common.errors import describe

_SPECIAL = {
    constants.FLUX_JOB_URGENCY_HOLD: "job held",
    constants.FLUX_JOB_URGENCY_EXPEDITE: "job expedited",
}


def main(
    jobid: Annotated[str, Argument(metavar="JOBID")],
    urgency: Annotated[str, Argument(metavar="URGENCY")],
    verbose: Annotated[bool, Option("-v", "--verbose", help="Tell what it was before.")] = False,
) -> None:
    """Set a pending job's urgency: 0 to 31, hold, default or expedite.

    Example: flux job urgency $(flux job last) hold
    """
    request = {"id": int(JobID(jobid)), "urgency": parse_urgency(urgency)}
    answer = flux.Flux().rpc("job-manager.urgency", request)
    try:
        old = answer.get()["old_urgency"]
    except OSError as error:
        raise OSError(error.errno, f"{jobid}: {describe(error)}") from None
    if verbose:
        remark(f"old urgency: {_SPECIAL.get(old, old)}")
