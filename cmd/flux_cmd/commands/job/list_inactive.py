import json
from typing import Annotated

from typer import Option

import flux
from flux.job.list import job_list_inactive
from flux_cmd.display.id_spelling import respelt_record
from flux_cmd.jobs.control import Count


def main(
    count: Count = 0,
    since: Annotated[
        float, Option("-s", "--since", metavar="TIMESTAMP", help="Only jobs that ended later.")
    ] = 0.0,
) -> None:
    """Print the raw attributes of inactive jobs (RFC 43), one JSON object to a line.

    Example: flux job list-inactive -c 10 | jq .waitstatus
    """
    for job in job_list_inactive(flux.Flux(), since, count).get_jobs():
        print(json.dumps(respelt_record(job)))
