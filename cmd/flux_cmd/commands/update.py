"""flux update"""

import json
from typing import Annotated, Any

from typer import Argument, Option

import flux
from flux.job import JobID
from flux.util import parse_fsd

_SYSTEM = "attributes.system."


def _parse(setting: str) -> tuple[str, Any]:
    key, equals, value = setting.partition("=")
    if not equals:
        raise ValueError(f"{setting!r} is not KEY=VALUE")
    if not key.startswith(("attributes.", "tasks.", "resources.")):
        key = _SYSTEM + ("job.name" if key == "name" else key)
    if key != f"{_SYSTEM}duration" or value.startswith(("+", "-")):
        return key, value
    seconds = parse_fsd(value)
    return key, 0.0 if seconds == float("inf") else seconds


def main(
    jobid: Annotated[str, Argument(metavar="JOBID")],
    settings: Annotated[list[str], Argument(metavar="KEY=VALUE...")],
    dry_run: Annotated[
        bool, Option("-n", "--dry-run", help="Print the updates, and send nothing.")
    ] = False,
    verbose: Annotated[bool, Option("-v", "--verbose", help="Print what was updated.")] = False,
    wait: Annotated[
        bool, Option("--wait", help="Return once the update is in the eventlog, as it always does.")
    ] = False,
) -> None:
    """Change a job's time limit, or the queue of a pending job.

    The keys are duration and queue. A duration with a sign moves the present limit by that much.

    Example: flux update $(flux job last) duration=+10m
    """
    job, updates = JobID(jobid), dict(map(_parse, settings))
    if dry_run:
        print(json.dumps(updates))
        return
    flux.Flux().rpc("job-manager.update", {"id": int(job), "updates": updates}).get()
    for key, value in updates.items() if verbose else ():
        print(f"{job}: {key} = {value}")
