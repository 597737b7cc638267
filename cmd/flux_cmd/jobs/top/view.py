"""One instance as ``flux top`` sees it. It fetches only the jobs that can be on the screen."""

from typing import Any, NamedTuple

from flux.core.handle import Flux
from flux.job.info import JobInfo
from flux.job.list import job_list
from flux.job.stats import JobStats
from flux.resource.list import resource_list
from flux_cmd.instance.broker_tree import broker_ranks
from flux_common import constants
from flux_common.formats.fields import get_treedict


class Usage(NamedTuple):
    name: str
    used: int
    down: int
    total: int


class QueueLine(NamedTuple):
    name: str
    counts: JobStats
    #: "disabled" if it takes no jobs, and "stopped" if it starts none.
    remarks: list[str]


class View:
    def __init__(self, handle: Flux, queue: str | None = None) -> None:
        self.handle = handle
        self.attrs: dict[str, str] = handle.rpc("attr.list", {}).get()
        #: The queue that is shown, or None for all queues.
        self.queue = queue
        self.cursor = 0
        #: The number of brokers, which changes in a served instance.
        self.size = 0
        self.usage: list[Usage] = []
        self.counts = JobStats(handle)
        self.queues: list[QueueLine] = []
        self.jobs: list[JobInfo] = []
        self.expiration = 0.0

    def refresh(self, rows: int) -> None:
        """Ask for everything anew. ``rows`` is how many jobs fit on the screen."""
        resources = resource_list(self.handle)
        self.size = len(broker_ranks(self.handle))
        answers = [
            self.handle.rpc(topic, {})
            for topic in ("job-list.job-stats", "job-manager.queue-status", "config.get")
        ]
        stats, status, config = (answer.get() for answer in answers)
        if self.queue is not None and self.queue not in status["queues"]:
            raise ValueError(f"there is no queue {self.queue!r}")
        self.counts = JobStats(self.handle, self.queue)._updated(stats)
        self.queues = [
            QueueLine(name, JobStats(self.handle, name)._updated(stats), _remarks(switches))
            for name, switches in status["queues"].items()
        ]
        requires = config.get("queues", {}).get(self.queue, {}).get("requires")
        self._count_resources(resources.get(), requires)
        self._list_jobs(self.cursor + 2 * rows)

    def _count_resources(self, listing: Any, properties: list[str] | None) -> None:
        self.expiration = get_treedict(listing.all.to_dict(), "execution.expiration", 0.0)
        if properties:
            listing = listing.copy_constraint({"properties": properties})
        sets = (listing.allocated, listing.down, listing.all)
        self.usage = [
            Usage(kind, *(getattr(resources, f"n{kind}") for resources in sets))
            for kind in ("nodes", "cores", "gpus")
        ]

    def _list_jobs(self, room: int) -> None:
        """Running jobs, and below them the pending ones that are next in line."""
        self.jobs = []
        for states in (constants.FLUX_JOB_STATE_RUNNING, constants.FLUX_JOB_STATE_PENDING):
            if (left := room - len(self.jobs)) > 0:
                everyone = constants.FLUX_USERID_UNKNOWN
                listing = job_list(self.handle, left, ["all"], everyone, states, queue=self.queue)
                self.jobs += listing.get_jobinfos()
        self.move(0)

    def move(self, steps: int) -> None:
        self.cursor = max(min(self.cursor + steps, len(self.jobs) - 1), 0)

    def turn_queue(self, steps: int) -> None:
        names: list[str | None] = [None, *(queue.name for queue in self.queues if queue.name)]
        self.queue = names[(names.index(self.queue) + steps) % len(names)]
        self.cursor = 0

    def selected_instance(self) -> str | None:
        job = self.jobs[self.cursor] if self.jobs else None
        return str(job.uri) if job and job.uri and job.state == "RUN" else None


def _remarks(switches: dict[str, str | None]) -> list[str]:
    words = (("submission", "disabled"), ("scheduling", "stopped"))
    return [word for switch, word in words if switches[switch] is not None]
