"""What later jobs may take without delaying the first waiting job of a queue.

If the time limits of running jobs show that the first job will fit by some time, that time is its
``start``, and nodes are set aside for it. A later job that ends by then may take anything. Any
other may take only what is ``spare``, which is what the first job will leave over at its start.

If the first job must wait for one with no time limit, nobody knows which nodes will come free, or
when. Then every node that it could use is set aside, with one exception: where the end of any
running job would give it more than it lacks, that much of the idle nodes is spare.
"""

import math
from dataclasses import dataclass
from functools import cache
from operator import attrgetter

from flux_common.formats import bitset
from flux_common.formats.allocation import Shares
from flux_common.formats.jobspec.spec import Demand
from flux_modules.sched.free_counts import (
    FreeCounts,
    NodeSets,
    add,
    less,
    lowest_ranks,
    move,
    total_units,
    units_in,
    units_of,
)
from flux_modules.sched.pool import Grant, Pool, memory_of

# Looking at this many shares, or sorting this many running jobs, takes as long as trying one job.
_SHARES_PER_TRY = 8
_GRANTS_PER_TRY = 64


@dataclass(slots=True)
class Reservation:
    start: float
    #: It covers every node, and can be more than is free now.
    spare: NodeSets
    #: What it took to work out, in tries of a job.
    effort: int

    def binds(self, end: float) -> bool:
        """Whether a job that ends then must keep to what is spare."""
        return end > self.start or self.start == math.inf

    def use(self, demand: Demand, shares: Shares) -> None:
        for share in shares:
            bit = 1 << share.rank
            free = next(free for free, ranks in self.spare.items() if ranks & bit)
            move(self.spare, bit, free, less(free, share.slots, demand))

    def changes_since(self, earlier: "Reservation") -> int:
        """The ranks on which a job that was held back may now find more."""
        if earlier.start != self.start:
            return -1
        changed = 0
        for free, ranks in self.spare.items():
            changed |= ranks & ~earlier.spare.get(free, 0)
        return changed


class _Endings:
    """What the ends of running jobs would bring to a demand, on the ranks that it can use."""

    def __init__(self, pool: Pool, demand: Demand, ranks: int) -> None:
        self._pool = pool
        self._usable = set(bitset.members(ranks))
        self._units = cache(lambda free: units_in(free, demand))
        self.shares_seen = 0

    def release(self, grant: Grant, future: dict[int, FreeCounts]) -> int | None:
        """End a job in ``future``. Returns the units gained, or None if it runs elsewhere."""
        gain = None
        self.shares_seen += len(grant.shares)
        for share in grant.shares:
            if share.rank in self._usable:
                node = self._pool.nodes[share.rank]
                before = future.get(share.rank, node.free)
                cores = before.cores + (share.cores & node.whole.cores).bit_count()
                gpus = before.gpus + (share.gpus & node.whole.gpus).bit_count()
                memory = before.memory + memory_of(share, grant.demand)
                idle = cores == node.capacity.cores
                after = future[share.rank] = FreeCounts(cores, gpus, memory, idle)
                gain = (gain or 0) + self._units(after) - self._units(before)
        return gain

    def least_gain(self, floor: int) -> int:
        """The fewest units that the end of any one job would bring, but at least ``floor``."""
        gains = []
        for grant in self._pool.grants.values():
            if (gain := self.release(grant, {})) is not None:
                if gain <= floor:
                    return floor
                gains.append(gain)
        return min(gains, default=floor)


def reserve(pool: Pool, demand: Demand, ranks: int, now: float) -> Reservation:
    """For a demand that would fit on those of ``ranks`` that are up, if they were empty."""
    ranks &= pool.up
    short = units_of(demand) - total_units(pool.free, ranks, demand)
    start, still_short = now, short
    future: dict[int, FreeCounts] = {}
    endings = _Endings(pool, demand, ranks)
    limited = [grant for grant in pool.grants.values() if grant.end < math.inf]
    for grant in sorted(limited, key=attrgetter("end")):
        if still_short <= 0 and grant.end > start:
            break
        if (gain := endings.release(grant, future)) is not None:
            start, still_short = grant.end, still_short - gain
    if still_short <= 0:
        spare = _spare_at_start(pool, demand, ranks, future)
    else:
        surplus = endings.least_gain(short) - short
        start, spare = math.inf, _spare_whatever_ends(pool, demand, ranks, surplus)
    effort = endings.shares_seen // _SHARES_PER_TRY + len(pool.grants) // _GRANTS_PER_TRY
    return Reservation(start, spare, effort)


def _left_over(free: FreeCounts, units: int, demand: Demand) -> FreeCounts:
    """What is spare on a node that sets some units aside."""
    return less(free, demand.slots if demand.nodes else units, demand) if units else free


def _spare_at_start(
    pool: Pool, demand: Demand, ranks: int, future: dict[int, FreeCounts]
) -> NodeSets:
    """What is spare at a known start. ``future`` has the nodes that will have changed by then."""
    changes: dict[tuple[FreeCounts, FreeCounts], int] = {}
    moved = 0
    for rank, free in future.items():
        change, bit = (pool.nodes[rank].free, free), 1 << rank
        changes[change] = changes.get(change, 0) | bit
        moved |= bit
    changes |= {(free, free): members & ~moved for free, members in pool.free.items()}
    spare: NodeSets = {}
    missing = units_of(demand)
    # The nodes that are fullest now are set aside first, which leaves the most for later jobs.
    for (_, free), members in sorted(changes.items()):
        each, candidates = units_in(free, demand), members & ranks
        if each and missing and candidates:
            count = min(missing // each, candidates.bit_count())
            chosen = _lowest(candidates, count)
            add(spare, _left_over(free, each, demand), chosen)
            missing -= count * each
            if missing and (last := _lowest(candidates ^ chosen, 1)):
                add(spare, _left_over(free, missing, demand), last)
                missing, chosen = 0, chosen | last
            members ^= chosen
        add(spare, free, members)
    return spare


def _spare_whatever_ends(pool: Pool, demand: Demand, ranks: int, surplus: int) -> NodeSets:
    """What is spare when the start is unknown: ``surplus`` units, taken from idle nodes."""
    spare: NodeSets = {}
    for free, members in sorted(pool.free.items()):
        add(spare, free, members & ~ranks)
        for capacity, alike in pool.capacities.items():
            nodes = members & alike & ranks
            each = units_in(capacity, demand)
            if nodes and each and free == capacity and surplus > 0:
                unneeded = _lowest(nodes, surplus // each)
                add(spare, free, unneeded)
                surplus -= each * unneeded.bit_count()
                nodes ^= unneeded
                if surplus and (last := _lowest(nodes, 1)):
                    add(
                        spare, _left_over(free, min(each - surplus, units_of(demand)), demand), last
                    )
                    surplus, nodes = 0, nodes ^ last
            add(spare, _left_over(free, min(each, units_of(demand)), demand), nodes)
    return spare


def _lowest(ranks: int, count: int) -> int:
    if count >= ranks.bit_count():
        return ranks
    return ranks & (2 << lowest_ranks(ranks, count)[-1]) - 1 if count else 0
