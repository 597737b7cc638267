"""Which job goes next: by priority, then by age, with EASY backfill.

The first job of each queue that has to wait has a reservation, which every later job respects.
Under ``fcfs``, no later job of its own queue starts at all. A job that would not fit on the nodes
that are up, even if they were empty, is stranded, and is nobody's first.

A pass looks only at the groups that are *ready*. Each other group waits in a ``Watch``:
for room, for nodes to come up, or for the reservation that held it back to change.
There is no I/O here, and no clock.
"""

import math
from bisect import bisect_left
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field

from flux_common.formats.allocation import Share, Shares
from flux_common.formats.config.queues import QueueConfig
from flux_common.formats.jobspec.constraints import Constraint
from flux_common.formats.jobspec.spec import Demand
from flux_modules.sched.free_counts import total_units, units_in, units_of
from flux_modules.sched.groups import Failure, Group, Key, job_of, key_of
from flux_modules.sched.pool import Grant, Pool
from flux_modules.sched.reservation import Reservation, reserve
from flux_modules.sched.waiting import Line, Watch

_WORK_PER_PASS = 1000


@dataclass(slots=True)
class Decisions:
    granted: list[tuple[int, Shares]] = field(default_factory=list)
    #: Jobs that no state of this inventory could run.
    denied: list[tuple[int, Demand]] = field(default_factory=list)
    #: How many jobs were tried.
    work: int = 0
    #: The effort that started no job, in tries.
    waste: int = 0

    @property
    def unfinished(self) -> bool:
        return self.work >= _WORK_PER_PASS


@dataclass(slots=True, eq=False)
class _Head:
    """The first job of a queue, once a later one has had to respect it."""

    group: Group
    key: Key
    demand: Demand
    #: Worked out when a later job could start but for it.
    reservation: Reservation | None = None
    stale: bool = False
    held_back: Watch = field(default_factory=Watch)


class Policy:
    def __init__(self) -> None:
        self.pool = Pool()
        self.pending: dict[int, tuple[Key, Group]] = {}
        self.queues: Mapping[str, QueueConfig] = {}
        #: Until it is, more nodes may come, and no job is denied.
        self.inventory_is_whole = False
        #: The ranks that are lost, and can never return.
        self.gone = 0
        #: The job that is being worked on, so that a fault can be laid at its door.
        self.considering: int | None = None
        self._groups: dict[Hashable, Group] = {}
        self._started: list[str] = []
        self._waste = 0
        self._reconsider_all()

    # What happens

    def define_nodes(self, nodes: Iterable[tuple[Share, int]], forget: bool, whole: bool) -> None:
        self.pool.define(nodes, forget)
        self.inventory_is_whole = whole
        # How jobs with memory are grouped depends on the nodes.
        regrouped = [group for group in self._groups.values() if group.demand.memory]
        for group in regrouped:
            del self._groups[group.name]
        self._reconsider_all()
        for group in regrouped:
            for key, demand in group.jobs.items():
                self._add(key, demand)

    def define_queues(self, queues: Mapping[str, QueueConfig], started: list[str]) -> None:
        self.queues, self._started = queues, started
        self._reconsider_all()

    def set_gone(self, ranks: int) -> None:
        if ranks != self.gone:
            self.gone = ranks
            self._reconsider_all()

    def set_states(self, online: int, drained: int) -> None:
        before = self.pool.up
        self.pool.set_states(online, drained)
        if changed := before ^ self.pool.up:
            self._changed |= changed
            watches = [self._parked, self._blocked, *(h.held_back for h in self._heads.values())]
            affected = [group for watch in watches for group in watch.take(changed)]
            for group in [*affected, *(g for g in self._ready.groups if g.ranks & changed)]:
                self._place(group)

    def enqueue(self, jobid: int, priority: int, demand: Demand) -> None:
        if jobid in self.pending:
            self.dequeue(jobid)
        self._add(key_of(jobid, priority), demand)

    def dequeue(self, jobid: int) -> None:
        if entry := self.pending.pop(jobid, None):
            key, group = entry
            del group.jobs[key]
            if not group.jobs:
                del self._groups[group.name]
                self._withdraw(group)

    def hold(self, jobid: int, demand: Demand, shares: Shares, expiration: float) -> None:
        """Learn of a job that runs already."""
        self.pool.take(jobid, Grant(demand, shares, expiration or math.inf))
        self._changed = -1

    def set_expiration(self, jobid: int, expiration: float) -> None:
        self.pool.set_end(jobid, expiration)
        self._changed = -1

    def free(self, jobid: int) -> None:
        self._changed |= self.pool.give_back(jobid)

    def forget_jobs(self) -> None:
        for jobid in list(self.pool.grants):
            self.free(jobid)
        self.pending, self._groups = {}, {}
        self._reconsider_all()

    # What is asked

    def constraint_of(self, demand: Demand) -> Constraint:
        queue = self.queues.get(demand.queue)
        if not (queue and queue.requires):
            return demand.constraint
        return ("and", ("properties", *queue.requires), demand.constraint)

    def ranks_for(self, demand: Demand) -> int:
        return self.pool.ranks_meeting(self.constraint_of(demand))

    def could_fit(self, demand: Demand, ranks: int) -> bool:
        """Whether it would fit on those ranks, if they were up and empty."""
        return total_units(self.pool.capacities, ranks, demand) >= units_of(demand)

    def firsts_before(self, key: Key) -> list[Group]:
        """The first group of each queue, where its first job comes before this one."""
        firsts = (line.first() for line in self._lines.values())
        return [group for group in firsts if group and group.first() < key]

    def decide(self, now: float, backfill: bool = True) -> Decisions:
        """Start all that may start now, or as much as one turn of the loop can bear.

        Without ``backfill``, jobs behind one that waits in their queue are left to a later pass.
        """
        decisions = Decisions()
        for group in self._hopeless:
            for key, demand in sorted(group.jobs.items()):
                decisions.denied.append((job_of(key), demand))
                self.dequeue(job_of(key))
        self._hopeless.clear()
        if not self.pool.has_free_core():
            return decisions
        self._waste = 0
        (self._serve_ready if backfill else self._serve_firsts)(now, decisions)
        decisions.waste = self._waste
        return decisions

    # Groups

    def _add(self, key: Key, demand: Demand) -> None:
        nodes, slots, cores, gpus, exclusive, _, queue, constraint, memory = demand
        # Amounts of memory go together when empty nodes take as many of the one as of the other.
        fits = memory and tuple(
            min(units_in(room, demand), units_of(demand)) for room in self.pool.capacities
        )
        name = (nodes, slots, cores, gpus, exclusive, queue, constraint, fits)
        if (group := self._groups.get(name)) is None:
            group = self._groups[name] = Group(name, demand, self.ranks_for(demand))
            group.add(key, demand)
            self._place(group)
        else:
            group.add(key, demand)
            if (group.is_varied or group.first() == key) and not group.stranded:
                self._line_up(group)
        self.pending[job_of(key)] = (key, group)

    def _reconsider_all(self) -> None:
        self._ready = Line(Group.candidate)
        #: For each started queue, the groups that are not stranded.
        self._lines = {name: Line(Group.first) for name in self._started}
        self._heads: dict[str, _Head] = {}
        self._blocked = Watch()
        #: Stranded, or in a stopped queue.
        self._parked = Watch()
        self._hopeless: list[Group] = []
        #: The ranks where something has changed that the last pass did not see.
        self._changed = 0
        for group in self._groups.values():
            group.ranks = self.ranks_for(group.demand)
            self._place(group)

    def _place(self, group: Group) -> None:
        demand = group.demand
        group.stranded = not self.could_fit(demand, group.ranks & self.pool.up)
        if not group.stranded:
            self._line_up(group)
            return
        self._withdraw(group)
        self._parked.add(group)
        if self.inventory_is_whole and not self.could_fit(demand, group.ranks & ~self.gone):
            self._hopeless.append(group)

    def _line_up(self, group: Group) -> None:
        if (line := self._lines.get(group.demand.queue)) is not None:
            line.add(group)
            group.start_over()
            self._ready.add(group)
        else:
            self._parked.add(group)

    def _withdraw(self, group: Group) -> None:
        if (line := self._lines.get(group.demand.queue)) is not None:
            line.discard(group)
        self._ready.discard(group)
        self._blocked.discard(group)
        self._parked.discard(group)
        for head in self._heads.values():
            head.held_back.discard(group)

    def _wake(self, watch: Watch, changed: int) -> None:
        for group in watch.take(changed):
            group.start_over()
            self._ready.add(group)

    # A pass

    def _serve_ready(self, now: float, decisions: Decisions) -> None:
        while not decisions.unfinished:
            self._catch_up(now)
            if not (ready := self._ready.first()):
                break
            self._serve(ready, self._ready.groups.pop(ready), now, decisions)
            if not self.pool.has_free_core():
                break

    def _serve_firsts(self, now: float, decisions: Decisions) -> None:
        lines = dict(self._lines)
        while not decisions.unfinished and (
            firsts := [*filter(None, map(Line.first, lines.values()))]
        ):
            group = min(firsts, key=Group.first)
            key = group.first()
            if self._heads_before(group, key) and self.pool.match(group.jobs[key], group.ranks):
                self._catch_up(now)  # It has another queue's reservation to respect.
            group.start_over()
            self._ready.discard(group)
            self._serve(group, key, now, decisions)
            if key in group.jobs:
                del lines[group.demand.queue]

    def _catch_up(self, now: float) -> None:
        if self._changed:
            changed, self._changed = self._changed, 0
            self._wake(self._blocked, changed)
            for head in self._heads.values():
                head.stale = True
                self._wake(head.held_back, changed)
        if self._heads:
            self._review_heads(now)

    def _review_heads(self, now: float) -> None:
        """Wake the groups that were held back for a reason that has changed."""
        for queue, head in list(self._heads.items()):
            first = self._lines[queue].first()
            if first is not head.group or (first.first(), first.jobs[first.first()]) != (
                head.key,
                head.demand,
            ):
                del self._heads[queue]
                self._wake(head.held_back, -1)
            elif head.stale:
                earlier, head.reservation, head.stale = head.reservation, None, False
                if earlier and head.held_back:
                    changed = self._reservation(head, now).changes_since(earlier)
                    self._wake(head.held_back, changed)

    def _reservation(self, head: _Head, now: float) -> Reservation:
        if head.reservation is None:
            head.reservation = reserve(self.pool, head.demand, head.group.ranks, now)
            self._waste += head.reservation.effort
        return head.reservation

    def _serve(self, group: Group, key: Key, now: float, decisions: Decisions) -> None:
        """Start jobs of the first ready group, until one cannot or another's turn comes."""
        pool, heads, turn_ends = self.pool, [], math.inf
        self.considering = job_of(key)
        if len(self._groups) > 1 or key != group.first():
            heads = self._heads_before(group, key)
            own = self._heads.get(group.demand.queue)
            if own in heads and own and not self.queues[group.demand.queue].backfill:
                own.held_back.add(group)
                self._waste += 1
                return
            turn_ends = self._turn_ends(group, key)
        while True:
            demand = group.jobs[key]
            end = now + demand.duration if demand.duration else math.inf
            decisions.work += 1
            shares = pool.match(demand, group.ranks)
            if not shares:
                self._blocked.add(group)
                self._pass_over(group, key, [], now)
                return
            if heads and not (shares := self._backfill(group, key, heads, now, shares)):
                return
            pool.take(jobid := job_of(key), Grant(demand, shares, end))
            decisions.granted.append((jobid, shares))
            self.dequeue(jobid)
            for head in self._heads.values():
                head.stale |= head not in heads and bool(head.group.ranks & group.ranks)
            if not group.jobs or (following := group.candidate()) is None:
                return
            if following > turn_ends or decisions.work >= _WORK_PER_PASS:
                self._ready.add(group)
                return
            key = following
            self.considering = job_of(key)

    def _pass_over(self, group: Group, key: Key, binding: list[Reservation], now: float) -> None:
        """Go on to the group's next job that wants less than this one, which cannot start."""
        self._waste += 1
        if not group.is_varied:
            return
        demand, limits = group.jobs[key], [reservation.spare for reservation in binding]

        def fails(memory: int) -> bool:
            return not self.pool.match(demand._replace(memory=memory), group.ranks, limits)

        memory = (
            demand.memory and not fails(0) and bisect_left(range(demand.memory), True, key=fails)
        )
        known = [reservation.start - now for reservation in binding if reservation.start < math.inf]
        group.pass_over(key, Failure(max(known, default=0.0), memory))
        self._ready.add(group)

    def _heads_before(self, group: Group, key: Key) -> list[_Head]:
        heads = []
        for first in self.firsts_before(key):
            queue = first.demand.queue
            if queue == group.demand.queue or first.ranks & group.ranks:
                if queue not in self._heads:
                    self._heads[queue] = _Head(first, first.first(), first.jobs[first.first()])
                heads.append(self._heads[queue])
        return heads

    def _turn_ends(self, group: Group, key: Key) -> float:
        """The next place in line that is another ready group's, or a queue's first."""
        places = [self._ready.first_key()]
        for line in self._lines.values():
            if line.first() is group:
                line.discard(group)
                places.append(line.first_key())
                line.add(group)
            else:
                places.append(line.first_key())
        return min((at for at in places if at is not None and at > key), default=math.inf)

    def _backfill(
        self, group: Group, key: Key, heads: list[_Head], now: float, shares: Shares
    ) -> Shares | None:
        """Where a job that fits on ``shares`` may go without delaying those before it."""
        demand = group.jobs[key]
        end = now + demand.duration if demand.duration else math.inf
        binding = {
            head: reservation
            for head in heads
            if head.group.ranks & group.ranks
            and (reservation := self._reservation(head, now)).binds(end)
        }
        if not binding:
            return shares
        if allowed := self.pool.match(demand, group.ranks, [r.spare for r in binding.values()]):
            for reservation in binding.values():
                reservation.use(demand, allowed)
            return allowed
        for head in binding:
            head.held_back.add(group)
        self._pass_over(group, key, list(binding.values()), now)
        return None
