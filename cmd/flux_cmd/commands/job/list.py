import json
from typing import Annotated

from typer import Option

import flux
from flux.job.list import JobList
from flux_cmd.display.id_spelling import respelt_record
from flux_cmd.jobs.control import Count, User


def main(
    count: Count = 0,
    states: Annotated[
        str, Option("-s", "--states", metavar="STATE,...", help="By default pending,running.")
    ] = "active",
    user: User = None,
    any_state: Annotated[bool, Option("-a", "--all-user", help="Inactive jobs too.")] = False,
    everything: Annotated[bool, Option("-A", "--all", help="All jobs of all users.")] = False,
) -> None:
    """Print the raw attributes of jobs (RFC 43), one JSON object to a line.

    Example: flux job list -a | jq .name
    """
    filters, user = ["all" if any_state or everything else states], "all" if everything else user
    query = JobList(flux.Flux(), filters=filters, user=user, max_entries=count)
    for job in query._each():
        print(json.dumps(respelt_record(job)))
