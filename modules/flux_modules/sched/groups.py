"""Pending jobs that ask for the same nodes, cores and GPUs.

They may differ in time limit and memory. When one of them cannot start, neither can any later one
that wants as much, so a pass goes straight to the next that wants less. Ten thousand blocked jobs
thus cost a few failed matches, and only one when they are equal.

Removal is lazy: a key that is gone is dropped when it is next met. A cancel takes constant time.
"""

import heapq
import math
from bisect import bisect_left, insort
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from flux_common.formats.jobspec.spec import Demand

#: A job's place in line, lowest first: by priority, then by age.
Key = int

_ID_BITS = 64
_ID_MASK = (1 << _ID_BITS) - 1
_BLOCK = 256


def key_of(jobid: int, priority: int) -> Key:
    return -priority << _ID_BITS | jobid


def job_of(key: Key) -> int:
    return key & _ID_MASK


class Failure(NamedTuple):
    """No job can start that runs for longer than this and needs at least that."""

    duration: float
    memory: int


@dataclass(slots=True)
class _Block:
    keys: list[Key]
    #: No job in the block wants less.
    duration: float = 0.0
    memory: int = 0


class Group:
    def __init__(self, name: Hashable, demand: Demand, ranks: int) -> None:
        self.name = name
        #: Stands for all its jobs, but for time limit and memory.
        self.demand = demand
        #: The ranks that its queue and constraint allow.
        self.ranks = ranks
        #: It would not fit even if every running job ended, so it holds up no other.
        self.stranded = False
        self.jobs: dict[Key, Demand] = {}
        self.is_varied = False
        self._heap: list[Key] = []
        #: The keys in order, made when they are first searched.
        self._blocks: list[_Block] = []
        self._added = 0
        self._failures: list[Failure] = []
        self._resume: Key | None = None

    def add(self, key: Key, demand: Demand) -> None:
        self._added += 1
        if self._added > 2 * len(self.jobs) + _BLOCK:
            self._heap, self._blocks, self._added = sorted(self.jobs), [], len(self.jobs)
        self.jobs[key] = demand
        heapq.heappush(self._heap, key)
        if demand is not self.demand and demand != self.demand:
            self.is_varied = True
        if blocks := self._blocks:
            at = self._block_of(key)
            block = blocks[at]
            insort(block.keys, key)
            block.duration = min(block.duration, demand.duration or math.inf)
            block.memory = min(block.memory, demand.memory)
            if len(block.keys) > 2 * _BLOCK:
                blocks[at : at + 1] = _Block(block.keys[:_BLOCK]), _Block(block.keys[_BLOCK:])

    def first(self) -> Key:
        heap = self._heap
        while heap[0] not in self.jobs:
            heapq.heappop(heap)
        return heap[0]

    def start_over(self) -> None:
        """Forget what has failed: something has changed."""
        if self._failures:
            self._failures, self._resume = [], None

    def pass_over(self, key: Key, failure: Failure) -> None:
        self._failures.append(failure)
        self._resume = key + 1

    def candidate(self) -> Key | None:
        """The first job that no failure rules out."""
        if self._resume is None:
            return self.first()
        if not self._blocks:
            keys = sorted(self.jobs)
            self._blocks = [_Block(keys[at : at + _BLOCK]) for at in range(0, len(keys), _BLOCK)]
        for block in self._blocks[self._block_of(self._resume) :]:
            if self._rules_out(block.duration, block.memory):
                continue
            for key in block.keys[bisect_left(block.keys, self._resume) :]:
                demand = self.jobs.get(key)
                if demand and not self._rules_out(demand.duration or math.inf, demand.memory):
                    self._resume = key
                    return key
            demands = [self.jobs[key] for key in block.keys if key in self.jobs]
            block.duration = min((d.duration or math.inf for d in demands), default=math.inf)
            block.memory = min((demand.memory for demand in demands), default=1 << 64)
        return None

    def _rules_out(self, duration: float, memory: int) -> bool:
        for longest, too_much in self._failures:
            if duration > longest and memory >= too_much:
                return True
        return False

    def _block_of(self, key: Key) -> int:
        at = bisect_left(self._blocks, key, key=lambda block: block.keys[-1])
        return min(at, len(self._blocks) - 1)
