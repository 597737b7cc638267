"""What is done to the instance as a whole: drains, stopping the queue, reading the journal."""

from flux.idset import IDset
from simulator.world import require


class Administrator:
    def __init__(self, scenario):
        self.drains = True
        self.cancelled_all = False
        #: The names of each job's events, by id, as the journal has told them.
        self.journal = {}
        self.journal_is_open = False
        self._scenario = scenario
        self._world = scenario.world
        self._drained = set()
        self._queue_stopped = False

    def errands(self):
        every = (self._drain_a_node,) * self.drains + (self._stop_queue, self._cancel_all)
        return [errand for errand in every if self._world.chance(0.1)]

    async def read_journal(self, client):
        def take(item):
            for job in item["jobs"]:
                self.journal.setdefault(job["id"], []).extend(event[1] for event in job["events"])

        self.journal_is_open = True
        try:
            await client.stream("job-manager.journal", {"full": True}, take)
        finally:
            self.journal_is_open = False

    async def reopen(self, leader):
        """Check that what was shut has stayed shut, through restarts too, and open it again."""
        size = self._scenario.allocation.shape.size
        drains = (await leader.rpc("resource.status"))["drain"]
        drained = {rank for ranks in drains for rank in IDset(ranks)}
        asked = {rank for rank in self._drained if rank < size}
        require(asked <= drained, "an acknowledged drain is kept", f"{asked}, but {drains}")
        if drained:
            await leader.rpc("resource.undrain", {"targets": str(IDset(drained))})
        queue = (await leader.rpc("job-manager.queue-status"))["queues"][""]
        stopped = queue["scheduling"] is not None
        require(stopped or not self._queue_stopped, "a stopped queue stays stopped", queue)
        if stopped:
            await self._switch_queue(leader, on=True)

    async def _drain_a_node(self, client):
        rank = self._world.random.randrange(self._scenario.allocation.shape.size)
        await client.rpc("resource.drain", {"targets": str(rank), "reason": "on trial"})
        self._world.note(f"rank {rank} is drained")
        self._drained.add(rank)

    async def _stop_queue(self, client):
        await self._switch_queue(client, on=False)
        self._world.note("the queue is stopped")
        self._queue_stopped = True

    async def _switch_queue(self, client, on):
        await client.rpc("job-manager.queue-set", {"names": [""], "switch": "scheduling", "on": on})

    async def _cancel_all(self, client):
        self._world.note("all jobs are cancelled")
        self.cancelled_all = True
        await client.rpc("job-manager.raiseall", {"states": 0xFF, "type": "cancel", "severity": 0})
