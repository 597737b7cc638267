import json

import flux
from flux.job import JobID
from flux_cmd.framework import cli
from flux_common.options import argument, option

_SYSTEM = "attributes.system."


def _parse(setting: str) -> tuple[str, str]:
    key, equals, value = setting.partition("=")
    if not equals:
        raise ValueError(f"{setting!r} is not KEY=VALUE")
    if not key.startswith(("attributes.", "tasks.", "resources.")):
        key = _SYSTEM + ("job.name" if key == "name" else key)
    return key, value


def main(
    jobid: str = argument("JOBID"),
    settings: list[str] = argument("KEY=VALUE..."),
    dry_run: bool = option("-n --dry-run", "Print the updates, and change nothing."),
    verbose: bool = option("-v --verbose", "Print what was updated."),
    wait: bool = option("--wait", "Return once the update is in the eventlog, as it always does."),
) -> None:
    """Change a job's time limit, or the queue of a pending job.

    The keys are duration and queue. A duration with a sign moves the present limit by that much.

    Example: flux update $(flux job last) duration=+10m
    """
    request = {"id": int(JobID(jobid)), "updates": dict(map(_parse, settings)), "dry_run": dry_run}
    updates = flux.Flux().rpc("job-manager.update", request).get()["updates"]
    if dry_run:
        print(json.dumps(updates))
    elif verbose:
        for key, value in updates.items():
            cli.warn(f"updated {key} to {value}", "INFO")
