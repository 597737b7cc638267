"""What later jobs may take without delaying the first waiting job of a queue.

If the time limits of running jobs show that the first job will fit by some time, that time is its
``start``, and nodes are set aside for it. A later job that ends by then may take anything. Any
other may take only what is ``spare``, which is what the first job will leave over at its start.

If the first job must wait for one with no time limit, nobody knows which nodes will come free, or
when. Then every node that it could use is set aside, with one exception: where the end of any
running job would give it more than it lacks, that much of the idle nodes is spare.

In a served instance, nodes are set aside in one allocation only: the one where the job can start
soonest, or else where it lacks least. They must still have time for the job when it starts. If no
nodes will, none is set aside.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from typing import NamedTuple

from flux_common.formats import bitset
from flux_common.formats.allocation import Shares
from flux_common.formats.jobspec.spec import Demand
from flux_modules.sched.free_counts import (
    FreeCounts,
    NodeSets,
    add,
    less,
    lowest_seats,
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

    def use(self, pool: Pool, demand: Demand, shares: Shares) -> None:
        for share in shares:
            bit = 1 << pool.nodes[share.rank].seat
            free = next(free for free, seats in self.spare.items() if seats & bit)
            move(self.spare, bit, free, less(free, share.slots, demand))

    def changes_since(self, earlier: "Reservation") -> int:
        """The seats on which a job that was held back may now find more."""
        if earlier.start != self.start:
            return -1
        changed = 0
        for free, seats in self.spare.items():
            changed |= seats & ~earlier.spare.get(free, 0)
        return changed


class _Endings:
    """What the ends of running jobs would bring to a demand, on the seats that it can use."""

    def __init__(self, pool: Pool, demand: Demand, seats: int) -> None:
        self._pool = pool
        self._usable = {pool.seated[seat].whole.rank for seat in bitset.members(seats)}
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

    def least_gain(self, grants: Collection[Grant], floor: int) -> int:
        """The fewest units that the end of any one job would bring, but at least ``floor``."""
        gains = []
        for grant in grants:
            if (gain := self.release(grant, {})) is not None:
                if gain <= floor:
                    return floor
                gains.append(gain)
        return min(gains, default=floor)


class _Outlook(NamedTuple):
    """When a demand is sure to fit on some nodes."""

    start: float
    #: The units that it lacks now.
    short: int
    seats: int
    #: By rank, the nodes that will have changed by the start.
    future: dict[int, FreeCounts]
    #: The jobs that may be running on the nodes.
    grants: Collection[Grant]
    endings: _Endings


def _outlook(
    pool: Pool, demand: Demand, seats: int, grants: Collection[Grant], now: float, latest: float
) -> _Outlook:
    """A start from ``latest`` on is of no interest, and counts as unknown."""
    short = units_of(demand) - total_units(pool.free, seats, demand)
    start, still_short = now, short
    future: dict[int, FreeCounts] = {}
    endings = _Endings(pool, demand, seats)
    limited = [grant for grant in grants if grant.end < latest]
    for grant in sorted(limited, key=attrgetter("end")):
        if still_short <= 0 and grant.end > start:
            break
        if (gain := endings.release(grant, future)) is not None:
            start, still_short = grant.end, still_short - gain
    return _Outlook(start if still_short <= 0 else math.inf, short, seats, future, grants, endings)


def _areas(pool: Pool, demand: Demand, seats: int) -> list[tuple[int, Collection[Grant]]]:
    """Each set of nodes that the demand may spread over, with the jobs that may run there."""
    if not pool.is_confined(demand):
        return [(seats, pool.grants.values())]
    running: dict[int, list[Grant]] = {}
    for grant in pool.grants.values():
        for share in grant.shares:
            if node := pool.nodes.get(share.rank):
                running.setdefault(node.allocation, []).append(grant)
                break
    return [
        (area, running.get(pool.seated[area.bit_length() - 1].allocation, []))
        for area in pool.areas(demand, seats)
    ]


def reserve(pool: Pool, demand: Demand, seats: int, now: float) -> Reservation:
    """For a demand that would fit on those of ``seats`` that are up, if they were empty."""
    outlooks, considered, soonest = [], [], math.inf
    for area, grants in _areas(pool, demand, seats & pool.up):
        while total_units(pool.capacities, area, demand) >= units_of(demand):
            outlook = _outlook(pool, demand, area, grants, now, soonest)
            considered.append(outlook.endings)
            # Without the nodes that are out of time by then, the start may be later still.
            late = outlook.start < math.inf and area & ~pool.with_time_for(demand, outlook.start)[0]
            if not late:
                outlooks.append(outlook)
                soonest = min(soonest, outlook.start)
                break
            area ^= late
    best = min(outlooks, key=attrgetter("start", "short"), default=None)
    if best is None:
        start, spare = math.inf, dict(pool.free)
    elif best.start < math.inf:
        start, spare = best.start, _spare_at_start(pool, demand, best.seats, best.future)
    else:
        surplus = best.endings.least_gain(best.grants, best.short) - best.short
        start, spare = math.inf, _spare_whatever_ends(pool, demand, best.seats, surplus)
    shares_seen = sum(endings.shares_seen for endings in considered)
    effort = shares_seen // _SHARES_PER_TRY + len(pool.grants) // _GRANTS_PER_TRY
    return Reservation(start, spare, effort)


def _left_over(free: FreeCounts, units: int, demand: Demand) -> FreeCounts:
    """What is spare on a node that sets some units aside."""
    return less(free, demand.slots if demand.nodes else units, demand) if units else free


def _spare_at_start(
    pool: Pool, demand: Demand, seats: int, future: dict[int, FreeCounts]
) -> NodeSets:
    """What is spare at a known start. ``future`` has the nodes that will have changed by then."""
    changes: dict[tuple[FreeCounts, FreeCounts], int] = {}
    moved = 0
    for rank, free in future.items():
        change, bit = (pool.nodes[rank].free, free), 1 << pool.nodes[rank].seat
        changes[change] = changes.get(change, 0) | bit
        moved |= bit
    changes |= {(free, free): members & ~moved for free, members in pool.free.items()}
    spare: NodeSets = {}
    missing = units_of(demand)
    # The nodes that are fullest now are set aside first, which leaves the most for later jobs.
    for (_, free), members in sorted(changes.items()):
        each, candidates = units_in(free, demand), members & seats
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


def _spare_whatever_ends(pool: Pool, demand: Demand, seats: int, surplus: int) -> NodeSets:
    """What is spare when the start is unknown: ``surplus`` units, taken from idle nodes."""
    spare: NodeSets = {}
    for free, members in sorted(pool.free.items()):
        add(spare, free, members & ~seats)
        for capacity, alike in pool.capacities.items():
            nodes = members & alike & seats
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


def _lowest(seats: int, count: int) -> int:
    if count >= seats.bit_count():
        return seats
    return seats & (2 << lowest_seats(seats, count)[-1]) - 1 if count else 0
