"""job-exec is an agent on every rank, and on rank 0 the coordinator as well."""

from typing import Any

from flux_common.module import Module
from flux_modules.job_exec.agent import Agent
from flux_modules.job_exec.coordinator import Coordinator
from flux_modules.job_exec.service import RunningJobService


class JobExec(Module):
    _coordinator: Coordinator | None = None

    async def start(self, args: list[str]) -> None:
        self._agent = Agent(self)
        await super().start(args)
        self.serve(self._agent)
        if self.host.rank == 0:
            self._coordinator = Coordinator(self)
            self.serve(RunningJobService(self._coordinator.runs))
            self.serve(self._coordinator)

    async def drain(self) -> None:
        if self._coordinator:
            await self._coordinator.drain()

    async def stop(self) -> None:
        await self._agent.stop()

    def stats(self) -> dict[str, Any]:
        return {"running_jobs": len(self._coordinator.runs)} if self._coordinator else {}
