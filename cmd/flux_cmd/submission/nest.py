"""The options of the commands whose job is a new instance."""

import json
import os
import shutil
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from flux.job import JobspecV1
from flux.job._submission import Submission
from flux_cmd.framework.values import parse_count
from flux_cmd.submission.options import JobOptions
from flux_cmd.submission.size import NodeOptions


class NestOptions(JobOptions, NodeOptions):
    nslots: Annotated[str | None, Option("-n", "--nslots", metavar="N", help="Take N slots.")] = (
        None
    )
    cores_per_slot: Annotated[
        str | None, Option("-c", "--cores-per-slot", metavar="N", help="Give each slot N cores.")
    ] = None
    gpus_per_slot: Annotated[
        str | None, Option("-g", "--gpus-per-slot", metavar="N", help="Give each slot N GPUs.")
    ] = None
    conf: Annotated[
        list[str] | None,
        Option("--conf", metavar="VALUE", help="Configure it: KEY=VALUE, text, a file or a name."),
    ] = None
    broker_opts: Annotated[
        list[str] | None,
        Option("--broker-opts", metavar="OPTIONS", help="Options for its brokers, between commas."),
    ] = None

    def nest_jobspec(self, program: list[str]) -> JobspecV1:
        nodes, slots = parse_count("--nodes", self.nodes), parse_count("--nslots", self.nslots)
        cores = parse_count("--cores-per-slot", self.cores_per_slot)
        if nodes is None and slots is None:
            raise ValueError("Number of slots to allocate must be specified: use -N or -n")
        if 0 in (nodes, slots, cores):
            raise ValueError("the numbers of nodes, slots and cores must be at least 1")
        options = [word for text in self.broker_opts or () for word in text.split(",") if word]
        jobspec = JobspecV1.from_nest_command(
            program,
            num_slots=slots or nodes or 1,
            cores_per_slot=cores or 1,
            gpus_per_slot=parse_count("--gpus-per-slot", self.gpus_per_slot),
            num_nodes=nodes,
            broker_opts=options,
            conf=_configuration(self.conf) if self.conf else None,
            exclusive=self.exclusive or slots is None,
            environment={},
        )
        return jobspec

    def apply_placement(self, jobspec: JobspecV1) -> None:
        super().apply_placement(jobspec)
        top = jobspec.resources[0]
        if self.mem is not None and top["type"] == "node":
            # --mem is for each slot, and the jobspec's is for the one broker on a node.
            jobspec.attributes["system"]["memory"] *= top["with"][0]["count"]

    def submission(self, jobspec: JobspecV1) -> Submission:
        submission = super().submission(jobspec)
        path = json.loads(submission.environment or "{}").get("PATH") or ""
        if os.path.basename(sys.argv[0]) != "flux" or shutil.which("flux", path=path):
            return submission
        # The job's environment would not find the broker.
        jobspec.jobspec["tasks"][0]["command"][0] = os.path.abspath(sys.argv[0])
        return super().submission(jobspec)


def _configuration(values: list[str]) -> dict[str, Any]:
    from flux_broker.services.config_check import check_config
    from flux_common.formats.config import loading

    table: dict[str, Any] = {}
    for value in values:
        is_name = not {"=", "\n", "/", "{"}.intersection(value)
        if is_name and not value.endswith((".toml", ".json")):
            value = _named_configuration(value)
        loading.merge(table, loading.from_option(value))
    try:
        json.dumps(table)
    except TypeError:
        raise ValueError("--conf: write dates and times as strings") from None
    check_config(table)  # Now, and not when the job has waited its turn.
    return table


def _named_configuration(name: str) -> str:
    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    roots = [home, *(os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")]
    for root in roots:
        for suffix in (".toml", ".json"):
            if (path := Path(root, "flux", "config", name + suffix)).is_file():
                return str(path)
    raise ValueError(f"--conf: there is no named configuration {name!r} in {home}/flux/config")
