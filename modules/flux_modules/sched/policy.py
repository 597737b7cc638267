"""Which job goes next: strictly by priority, then by age."""

import heapq
from collections.abc import Iterator

from flux._jobs.allocation import Shares
from flux._jobs.spec import Demand
from flux_modules.sched.pool import Pool


class FirstCome:
    def __init__(self) -> None:
        self.pending: dict[int, tuple[int, Demand]] = {}
        #: Entries that ``pending`` no longer backs are skipped, so a cancel takes constant time.
        self._order: list[tuple[int, int]] = []

    def add(self, jobid: int, priority: int, demand: Demand) -> None:
        self.pending[jobid] = (priority, demand)
        heapq.heappush(self._order, (-priority, jobid))

    def remove(self, jobid: int) -> None:
        self.pending.pop(jobid, None)

    def decide(self, pool: Pool) -> Iterator[tuple[int, Demand, Shares | None]]:
        """Jobs to start, and jobs that never can (None). The caller takes each from the pool."""
        while self._order:
            rank, jobid = self._order[0]
            priority, demand = self.pending.get(jobid, (0, None))
            if demand and priority == -rank:
                shares = pool.match(demand)
                if not shares and not pool.never_fits(demand):
                    return
                del self.pending[jobid]
                yield jobid, demand, shares
            heapq.heappop(self._order)
