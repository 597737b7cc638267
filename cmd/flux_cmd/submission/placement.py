"""The options that say where and when a job may run."""

import re
from functools import lru_cache
from typing import Annotated, Any

from typer import Option

from flux.job import JobspecV1
from flux_cmd.framework.cli import Options
from flux_cmd.framework.values import parse_count, parse_setting


class PlacementOptions(Options):
    queue: Annotated[
        str | None, Option("-q", "--queue", metavar="NAME", help="Submit to this queue.")
    ] = None
    bank: Annotated[
        str | None, Option("-B", "--bank", metavar="NAME", help="Record this bank with the job.")
    ] = None
    requires: Annotated[
        list[str] | None,
        Option("--requires", metavar="QUERY", help="Use only such nodes: 'ssd -host:n[1-3]'."),
    ] = None
    mem: Annotated[
        str | None,
        Option("--mem", metavar="SIZE", help="Reserve memory for each task, such as 500M or 4G."),
    ] = None
    dependency: Annotated[
        list[str] | None,
        Option("--dependency", metavar="URI", help="Wait for another job, as in afterok:JOBID."),
    ] = None
    begin_time: Annotated[
        str | None,
        Option("--begin-time", metavar="WHEN", help="Start no sooner than a date, or than +1h."),
    ] = None
    retries: Annotated[
        str | None,
        Option("--retries", metavar="N", help="Run a job that fails again, up to N times."),
    ] = None
    requeue: Annotated[
        bool,
        Option("--requeue", help="Run the job again if it is interrupted, but not if it fails."),
    ] = False

    def apply_placement(self, jobspec: JobspecV1) -> None:
        if self.queue:
            jobspec.setattr("queue", self.queue)
        if self.bank:
            jobspec.setattr("bank", self.bank)
        if self.requires:
            from flux_cmd.submission.requirements import parse_requirements

            jobspec.setattr("constraints", parse_requirements(self.requires))
        if self.mem is not None:
            jobspec.setattr("memory", _bytes(self.mem))
        dependencies = [_dependency(uri) for uri in self.dependency or ()]
        if self.begin_time is not None:
            dependencies.append({"scheme": "begin-time", "value": _timestamp(self.begin_time)})
        if dependencies:
            jobspec.setattr("dependencies", dependencies)
        if retries := parse_count("--retries", self.retries):
            jobspec.setattr("retries", retries)
        if self.requeue:
            jobspec.setattr("requeue", True)


def _bytes(text: str) -> int:
    from flux_common.formats.units import parse_size

    try:
        return parse_size(text)
    except ValueError as error:
        raise ValueError(f"--mem: {error}") from None


def _dependency(uri: str) -> dict[str, Any]:
    """SCHEME:VALUE?KEY=VALUE&... as an object (RFC 26)."""
    target, _, query = uri.partition("?")
    scheme, _, value = target.partition(":")
    if not scheme or (not value and scheme != "singleton"):
        raise ValueError(f"--dependency={uri}: expected SCHEME:VALUE, such as afterok:JOBID")
    extras = dict(parse_setting(pair) for pair in re.split("[&;]", query) if pair)
    return {**extras, "scheme": scheme, "value": value}


@lru_cache(maxsize=1)  # So that all the copies of a job count from the same moment.
def _timestamp(when: str) -> str:
    from flux.util import parse_datetime

    try:
        return str(parse_datetime(when).timestamp())
    except (ValueError, OverflowError) as error:
        raise ValueError(f"--begin-time: {error}") from None
