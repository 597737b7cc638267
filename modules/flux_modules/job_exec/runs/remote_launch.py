"""A run's launch on one node, as rank 0 knows it."""

from dataclasses import dataclass

from flux_modules.job_exec.channel import Channel


@dataclass(slots=True)
class Part:
    rank: int
    host: str
    channel: Channel
    #: Empty until the launch has been ordered.
    task_ranks: list[int]
    pids: list[int] | None = None
    #: Whether its launcher got SIGTERM, which then came to its tasks too, most likely.
    signalled: bool = False
