"""job-exec is an agent on every rank, and on rank 0 the coordinator as well."""

from typing import Any

from flux_common.module import Module
from flux_common.protocol.job_records import GetMarks
from flux_modules.job_exec.adoption.agent import KeepingAgent
from flux_modules.job_exec.agent import Agent
from flux_modules.job_exec.coordinator import Coordinator
from flux_modules.job_exec.service import RunningJobService


class JobExec(Module):
    _coordinator: Coordinator | None = None

    async def start(self, args: list[str]) -> None:
        self._agent = KeepingAgent(self) if self.host.served else Agent(self)
        await super().start(args)
        self.serve(self._agent)
        if self.host.rank == 0:
            marks = await self.rpc("kvs.jobs-query", GetMarks()) if self.host.served else {}
            self._coordinator = Coordinator(self, marks)
            self.serve(self._coordinator.departures)
            self.serve(RunningJobService(self._coordinator.runs))
            self.serve(self._coordinator)

    async def drain(self) -> None:
        if self._coordinator:
            await self._coordinator.drain()

    async def stop(self) -> None:
        await self._agent.stop()

    def stats(self) -> dict[str, Any]:
        return {"running_jobs": len(self._coordinator.runs)} if self._coordinator else {}
