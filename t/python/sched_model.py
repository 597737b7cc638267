"""A plain model of a machine and its jobs: sets and loops, with nothing of the scheduler's own."""

import math
from dataclasses import dataclass, field
from itertools import combinations

from flux_common.formats.jobspec.spec import Demand


@dataclass
class Node:
    cores: int
    gpus: int
    memory: int
    properties: tuple
    online: bool = True
    drained: bool = False


@dataclass(eq=False)
class Job:
    id: int
    priority: int
    demand: Demand
    end: float = math.inf
    shares: tuple = ()

    @property
    def place(self):
        return -self.priority, self.id


def ids(bits):
    return {n for n in range(bits.bit_length()) if bits >> n & 1}


def meets(constraint, rank, node):
    operator, *values = constraint or ("and",)
    if operator == "properties":
        return all((name.lstrip("^") in node.properties) != (name[0] == "^") for name in values)
    if operator == "hostlist":
        return f"n{rank}" in values
    if operator == "ranks":
        return str(rank) in values
    results = [meets(value, rank, node) for value in values]
    return {"and": all(results), "or": any(results) or not values, "not": not all(results)}[
        operator
    ]


@dataclass
class Model:
    nodes: list
    queues: dict
    started: list
    now: float = 100.0
    pending: list = field(default_factory=list)
    running: list = field(default_factory=list)

    def allowed(self, demand):
        return {
            rank
            for rank, node in enumerate(self.nodes)
            if meets(demand.constraint, rank, node)
            and set(self.queues[demand.queue].requires) <= set(node.properties)
        }

    def usable(self, demand):
        return {r for r in self.allowed(demand) if self.nodes[r].online > self.nodes[r].drained}

    def free(self, rank, running):
        node = self.nodes[rank]
        cores, gpus, memory = set(range(node.cores)), set(range(node.gpus)), node.memory
        for job in running:
            for share in job.shares:
                if share.rank == rank:
                    cores -= ids(share.cores)
                    gpus -= ids(share.gpus)
                    memory -= share.slots * job.demand.memory
        return cores, gpus, memory

    def fits(self, demand, running, ranks=None):
        counts = []
        for rank in self.usable(demand) if ranks is None else ranks:
            cores, gpus, memory = self.free(rank, running)
            slots = 0
            while (
                (slots + 1) * demand.cores <= len(cores)
                and (slots + 1) * demand.gpus <= len(gpus)
                and (slots + 1) * demand.memory <= memory
            ):
                slots += 1
            if not demand.exclusive or len(cores) == self.nodes[rank].cores:
                counts.append(slots)
        if demand.nodes:
            return sum(count >= demand.slots for count in counts) >= demand.nodes
        return sum(counts) >= demand.slots

    def firsts_before(self, job):
        """The first job of each started queue that is not waiting for a node to come up."""
        firsts = {}
        for other in sorted(self.pending, key=lambda other: other.place):
            if other.demand.queue in self.started and self.fits(other.demand, []):
                firsts.setdefault(other.demand.queue, other)
        return [first for first in firsts.values() if first.place < job.place]

    def sure_start(self, demand, running):
        """When time limits alone make room for it."""
        if self.fits(demand, running):
            return -math.inf
        for time in sorted(job.end for job in running if job.end < math.inf):
            if self.fits(demand, [job for job in running if job.end > time]):
                return time
        return math.inf

    def delays(self, job, first):
        before = self.sure_start(first.demand, self.running)
        if before < math.inf:
            after = self.sure_start(first.demand, [*self.running, job])
            return after > max(before, self.now)
        # With no time to go by, it must make no difference whichever jobs end.
        return any(
            self.fits(first.demand, rest) and not self.fits(first.demand, [*rest, job])
            for ended in (1, 2, 3, len(self.running) - 1, len(self.running))
            for rest in combinations(self.running, max(len(self.running) - ended, 0))
        )

    def is_runnable(self, job):
        """Whether it fits now, out of the way of every first job that it could delay."""
        demand, ranks = job.demand, self.usable(job.demand)
        if demand.queue not in self.started:
            return False
        for first in self.firsts_before(job):
            in_order = self.queues[demand.queue].policy.value == "fcfs"
            if in_order and first.demand.queue == demand.queue:
                return False
            start = self.sure_start(first.demand, self.running)
            if not (demand.duration and self.now + demand.duration <= start < math.inf):
                ranks -= self.usable(first.demand)
        return self.fits(demand, self.running, ranks)
