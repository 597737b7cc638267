"""The options that say where and when a job may run."""

from typing import Annotated

from typer import Option

from flux.job import JobspecV1
from flux_cmd.cli import Options


class PlacementOptions(Options):
    queue: Annotated[
        str | None, Option("-q", "--queue", metavar="NAME", help="Submit to this queue.")
    ] = None
    bank: Annotated[
        str | None, Option("-B", "--bank", metavar="NAME", help="Record this bank with the job.")
    ] = None

    def apply_placement(self, jobspec: JobspecV1) -> None:
        if self.queue:
            jobspec.setattr("queue", self.queue)
        if self.bank:
            jobspec.setattr("bank", self.bank)
