"""The scheduler's protocol. ``job_manager.scheduling`` and ``resource`` describe the streams.

``sched.check {demands}`` gives, for each, the reason why it can never run, or None.
"""

from typing import Any

from flux._jobs.allocation import Share, Shares
from flux._jobs.spec import Demand
from flux._module import Module, Peer, Request, request
from flux_modules.sched.policy import FirstCome
from flux_modules.sched.pool import Pool


class Sched(Module):
    async def start(self, args: list[str]) -> None:
        await super().start(args)
        self._pool = Pool()
        self._forget_jobs()
        Peer(self, "resource.acquire", self._on_resources, self._on_resources_gone)
        Peer(self, "job-manager.sched", self._on_updates, self._forget_jobs)

    def stats(self) -> dict[str, Any]:
        return {"pending_jobs": len(self._policy.pending), "allocated_jobs": len(self._granted)}

    def _forget_jobs(self) -> None:
        self._policy = FirstCome()
        self._granted: dict[int, Shares] = {}
        self._pool.used.clear()

    def _on_resources(self, update: dict[str, Any]) -> None:
        self._pool.nodes |= {node.rank: node for node in update["nodes"]}
        self._pool.up = update["up"]
        self.later(self._schedule)

    def _on_resources_gone(self) -> None:
        self._pool.nodes.clear()

    def _on_updates(self, updates: list[tuple[Any, ...]]) -> None:
        for update in updates:
            match update:
                case ("free", jobid):
                    self._pool.give_back(self._granted.pop(jobid, ()))
                case ("enqueue", jobid, priority, demand) if jobid not in self._granted:
                    self._policy.add(jobid, priority, demand)
                case ("dequeue", jobid):
                    self._policy.remove(jobid)
                case ("held", jobid, _, shares, _):
                    self._grant(jobid, shares)
        self.later(self._schedule)

    def _grant(self, jobid: int, shares: Shares) -> None:
        self._granted[jobid] = shares
        self._pool.take(shares)

    def _inventory_is_whole(self) -> bool:
        return len(self._pool.nodes) >= int(self.host.attrs["broker.quorum"])

    def _schedule(self) -> None:
        if not self._inventory_is_whole():
            return
        granted, denied = [], []
        for jobid, demand, shares in self._policy.decide(self._pool):
            if shares:
                self._grant(jobid, shares)
                granted.append((jobid, shares))
            else:
                denied.append((jobid, self._why_not(demand)))
        if granted or denied:
            self.send("job-manager.alloc", {"granted": granted, "denied": denied})

    def _why_not(self, demand: Demand) -> str:
        nodes = self._pool.nodes.values()
        cores, gpus = (
            sum(part.bit_count() for part in parts)
            for parts in zip(*((n.cores, n.gpus) for n in nodes), strict=True)
        )
        where = f" on each of {demand.nodes} nodes" if demand.nodes else ""
        return (
            f"unsatisfiable request: {demand.slots} x ({demand.cores} cores, {demand.gpus} GPUs)"
            f"{where}; the instance has {len(nodes)} nodes, {cores} cores and {gpus} GPUs"
        )

    @request("sched.check")
    def _check(self, request: Request) -> list[str | None]:
        whole = self._inventory_is_whole()
        return [
            self._why_not(demand) if whole and self._pool.never_fits(demand) else None
            for demand in request.get("demands", list)
        ]

    @request("sched.allocated")
    def _allocated(self, _: Request) -> list[Share]:
        nodes, used = self._pool.nodes, self._pool.used
        return [
            Share(rank, nodes[rank].host, *used[rank]) for rank in sorted(used) if rank in nodes
        ]
