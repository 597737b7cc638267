"""A listing that goes on into the instances that run as jobs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from flux.core.handle import Flux
from flux.job.info import JobInfo
from flux.job.stats import JobStats
from flux_cmd.display.id_spelling import respelt_record
from flux_cmd.display.terminal import remark


@dataclass
class Listing:
    """The listing of one instance, and those of the instances that run in it."""

    jobs: list[JobInfo]
    counts: JobStats | None = None
    truncated: bool = False
    nested: dict[JobInfo, "Listing"] = field(default_factory=dict)

    def descend(self, fetch: Callable[[Flux], "Listing"], levels: int, threads: int | None) -> None:
        from flux.job._instance import connect

        def visit(job: JobInfo) -> None:
            self.nested[job] = Listing([])
            try:
                with connect(job.uri) as handle:
                    self.nested[job] = fetch(handle)
            except OSError as error:
                remark(f"flux-jobs: WARNING: {job.id}: {error.strerror}")
            self.nested[job].descend(fetch, levels - 1, threads)

        if levels:
            for_each_instance(visit, self.jobs, threads)

    def walk(self, path: str = "") -> Iterator[tuple[str, "Listing"]]:
        yield path, self
        for job in self.jobs if self.nested else ():
            if job in self.nested:
                yield from self.nested[job].walk(f"{path}/{job.id}".lstrip("/"))

    def as_json(self) -> list[dict[str, Any]]:
        return [
            dict(respelt_record(job.to_dict()))
            | ({"jobs": self.nested[job].as_json()} if job in self.nested else {})
            for job in self.jobs
        ]


def for_each_instance(
    action: Callable[[JobInfo], object], jobs: list[JobInfo], threads: int | None
) -> None:
    """Do something for each job that is a running instance, to several at a time."""
    if instances := [job for job in jobs if job.state == "RUN" and job.uri]:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(action, instances))
