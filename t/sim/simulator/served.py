"""A scenario for a served instance: nodes come and go, and each leader adopts the running jobs.

The loss of a leader excuses nothing here, except for tasks on the leader's own node.
"""

import asyncio
import itertools
import math

from simulator import invariants
from simulator.allocation import Shape
from simulator.campaign import Campaign
from simulator.faults import Faults
from simulator.scenario import Scenario
from simulator.tasks import Script
from simulator.users import Job, Users
from simulator.world import require

# The longest that there is no leader. Four such spells in a row are within the nodes' grace.
_LONGEST_ABSENCE = 25


def is_served(seed):
    return seed % 3 == 2


def scenario_of(seed):
    return (ServedScenario if is_served(seed) else Scenario)(seed)


class ServedUsers(Users):
    def _invent(self):
        """More jobs last for a while, and more have a limit that a node must have time for."""
        job, world = super()._invent(), self._world
        if world.chance(0.5):
            job.script.seconds, job.script.lines = world.span(0.5, 15), world.random.randint(1, 8)
        if world.chance(0.3):
            job.script.puts, job.to_file = 10, world.chance(0.5)
        if not job.time_limit and world.chance(0.4):
            job.time_limit = world.span(3, 100)
        return job


class ServedFaults(Faults):
    mild = (*Faults.mild, "join", "end_of_group")
    mild += ("kill_leader",) * 6 + ("hand_over", "lose_leaders_host") * 2
    harsh = ("reset", "outage", "shut_down")

    def __init__(self, scenario):
        super().__init__(scenario)
        self._succession = asyncio.Lock()
        #: When the batch system began to signal each machine, and when a node's news was held up.
        self._signalled = {}
        self._silenced = []

    def excuse_late_news(self, job):
        """A task that dies of SIGTERM is taken to have failed, if no more is heard of its node."""
        for task, machine in job.script.placed:
            if (at := self._signalled.get(machine)) and task.began < at + 1 and task.ended > at:
                job.signalled |= any(at <= moment < at + 0.2 for moment in self._silenced)

    async def _at_random_point(self, fault):
        """Most faults wait for a task to start, since adoption has no work before then."""
        if self._world.chance(0.7):
            scripts, deadline = self._scenario.scripts.values(), self._world.now + 5
            while self._world.now < deadline and not any(script.starts for script in scripts):
                await asyncio.sleep(0.02)
        await super()._at_random_point(fault)

    def _can_come(self, fault):
        """Much can happen to the nodes while there is no leader, too."""
        in_modules = (self._reload, self._refuse_writes, self._throw_in_module)
        leader = self._allocation.processes[0]
        if fault in in_modules:
            return super()._can_come(fault) and leader.broker.exit_code is None
        return bool(self._pick())

    def _excuse_storm(self, faults):
        if self._reset in faults or self._outage in faults:
            self.victims.update(self._allocation.processes)

    def _pick(self, lowest=0):
        ready = [p for p in self._scenario.ready_processes() if p.rank >= lowest]
        ready += [process for process in ready if process.rank and process.transport.children()]
        return self._world.random.choice(ready) if ready else None

    async def _crash(self):
        self._silenced.append(self._world.now)
        return await super()._crash()

    async def _hold_up(self, process, seconds, dies=False):
        self._silenced.append(self._world.now)
        await super()._hold_up(process, seconds, dies)

    async def _join(self):
        self._scenario.join_some()

    async def _end_of_group(self):
        if process := self._pick(1):
            group = next(g for g in self._allocation.groups if process in g.processes)
            self._world.note(f"FAULT: the allocation of {process.loop.name} ends")
            self.victims.update(each.rank for each in group.processes)
            for each in group.processes:
                self._signalled.setdefault(each.machine, self._world.now)
            await self._signal_everything(list(group.processes))

    async def _kill_leader(self):
        await self._replace_leader("is killed", self._kill)

    async def _lose_leaders_host(self):
        async def lose(leader):
            leader.transport.vanish()
            leader.kill()

        await self._replace_leader("dies with its host", lose)

    async def _hand_over(self):
        async def hand_over(leader):
            async with self._storage:
                await self._scenario.until(lambda: not leader.alive or self._allocation.started, "")
                self.all_interrupted |= self._allocation.leader_runs_jobs
                leader.loop.post(leader.get_sigterm)
                await self._scenario.until(lambda: not leader.alive, "shutdown ends")

        await self._replace_leader("hands over", hand_over)

    async def _shut_down(self):
        async def shut_down(leader):
            async with self._storage:
                await self._scenario.until(lambda: self._allocation.started, "the instance starts")
                self.all_interrupted = True
                await self._scenario.shut_down(leader)
            self.victims.update(self._allocation.processes)

        await self._replace_leader("shuts down", shut_down)

    async def _kill(self, leader):
        leader.kill()

    async def _replace_leader(self, how, end):
        world, campaign = self._world, self._allocation
        async with self._succession:
            world.note(f"FAULT: {campaign.processes[0].loop.name} {how}")
            self.tasks_lost.add(0)
            await end(campaign.processes[0])
            await asyncio.sleep(world.span(0.01, _LONGEST_ABSENCE))
            self._scenario.serve()
        # The next fault may meet this leader while it is still starting.
        await self._scenario.until(lambda: campaign.started, "the instance starts")


class ServedScenario(Scenario):
    def __init__(self, seed):
        super().__init__(seed)
        self.users = ServedUsers(self)
        self.faults = ServedFaults(self)
        self.administrator.drains = False  # A drain goes with its node.

    async def random_plot(self, only=None):
        pick = self.world.random.choice
        size, fanout = pick([(1, 2), (2, 2), (2, 2), (3, 1), (3, 2), (4, 1)])
        await self.boot(Shape(size, fanout, pick([1, 2]), pick([15, 60])), self.world.chance(0.15))
        if self.world.chance(0.7):
            await self.join(size)
        for _ in range(self.world.random.randint(0, 2)):
            self.loop.call_later(self.world.span(1e-3, 5), self.join_some)
        self.users.begin()
        await self._expect(self.faults.strike(only))
        await self.finish(self.users.errands)
        await self.conclude()

    async def conclude(self):
        """A last group makes sure that every job can run."""
        await self.settle()
        size = self.allocation.shape.size
        if not any(
            group.stays
            and sum(p.alive and p.rank not in self.faults.victims for p in group.processes) == size
            for group in self.allocation.groups
        ):
            await self.join(size)
        await super().conclude()

    # What plots use

    async def boot(self, shape, leader_runs_jobs=False):
        self.allocations.append(Campaign(self.world, shape, self.scripts, leader_runs_jobs))
        self.serve()
        await self.until(lambda: self.allocation.started, "the instance starts")

    def serve(self):
        campaign = self.allocation
        campaign.serve(self._make_statedir(f"leader{campaign.leaders + 1}", campaign.statedir))

    async def join(self, size, **terms):
        """Returns the group once its brokers are up."""
        group = self.allocation.join(size, **terms)
        await self.until(
            lambda: sum(p.rank in self.allocation.members().up for p in group.processes) == size,
            "a group joins",
        )
        return group

    def join_some(self):
        world = self.world
        self.allocation.join(
            world.random.choice([1, 1, self.allocation.shape.size]),
            world.span(15, 60) if world.chance(0.5) else math.inf,
            world.span(0.5, 15) if world.chance(0.4) else 0.0,
        )

    def ready_processes(self):
        processes = self.allocation.processes.values()
        return [p for p in processes if p.alive and p.broker.modules_loaded]

    def connect(self, rank=None, prefix=None):
        if rank is not None:
            return super().connect(rank, prefix)
        ready = self.ready_processes() or [self.allocation.processes[0]]
        return self.client_of(self.world.random.choice(ready))

    async def settle(self):
        groups = self.allocation.groups
        await super().settle()
        while any(group.arriving for group in groups):
            await super().settle()

    # The end

    async def _cancel_what_cannot_run(self, leader):
        pass

    async def _fill(self, leader):
        """The nodes that stay run a job each, all at once."""

        def lingering():
            return [
                process.loop.name
                for group in self.allocation.groups
                for process in group.processes
                if process.alive and (process.told_to_end or not group.stays)
            ]

        await self.until(lambda: not lingering(), "a node leaves when it is due to", lingering)
        await self.settle()
        campaign = self.allocation
        nodes = len(campaign.alive()) - (not campaign.leader_runs_jobs)
        jobs = [Job(f"filler{n}", Script(3.0), 1, campaign.shape.cores) for n in range(nodes)]
        for job in map(self.users.add, jobs):
            await self.users.submit(job, leader)
        for job in jobs:
            await self.users.watch(job, "eventlog", leader)
        used = {machine for job in jobs for _, machine in job.script.placed}
        require(len(used) == nodes, "every core is free", f"{len(used)} of {nodes} nodes were used")

    async def _check(self, leader):
        for job in self.users.jobs:
            self.faults.excuse_late_news(job)
        await super()._check(leader)

    def _gone(self):
        """A node that leaves because it is idle harms no job."""
        limited = {
            rank for rank, p in self.allocation.processes.items() if p.machine.ends_at < math.inf
        }
        return super()._gone() & (self.faults.victims | limited)

    def _check_further(self, record):
        invariants.nodes_had_time(record)
        invariants.time_limit_was_kept(record, self.faults.seconds_held_up)

    def _check_brokers(self):
        for subscriber in itertools.chain(*self.users.subscribers):
            seen = subscriber.events
            require(len(set(seen)) == len(seen), "an event comes once", seen)
        for group in self.allocation.groups:
            is_hurt = any(process.rank in self.faults.victims for process in group.processes)
            for process in group.processes:
                # One that had yet to get in may have lost its only way there.
                if not process.broker.overlay.joined and (is_hurt or not group.stays):
                    continue
                is_well = process.alive if group.stays else process.exit_code == 0
                is_victim = process.rank in self.faults.victims
                require(is_well or is_victim, "a healthy broker stays", process.loop.name)
        self._check_nothing_is_kept()

    def _check_nothing_is_kept(self):
        leader, present = self.allocation.processes[0].broker, set(self.allocation.alive())
        job_exec = next(module for module in leader.loader.loaded() if module.name == "job-exec")
        coordinator = job_exec._coordinator
        marks = [name for name in coordinator._recorder.marks if name.startswith("output.")]
        kept = {*coordinator._channels, *coordinator.departures.leaving}
        kept |= {int(name.removeprefix("output.")) for name in marks}
        require(kept <= present, "nothing is kept of a node that has left", kept - present)
