"""job-exec on rank 0: obeys the job manager, and keeps the channels to the nodes."""

import asyncio
import signal
from typing import Any

from flux._jobs.settings import kill_timeouts
from flux._module import Module, Peer
from flux._module.base import LOADED
from flux_modules.job_exec.channel import Channel
from flux_modules.job_exec.output_flow import OutputRoom
from flux_modules.job_exec.real_run import RealRun
from flux_modules.job_exec.recorder import Recorder
from flux_modules.job_exec.run import Order, Run, SimulatedRun, Surroundings

# After SIGKILL was sent, how long an unload waits for the last reports.
_LAST_REPORT_SECONDS = 3.0


class Coordinator:
    def __init__(self, module: Module) -> None:
        kill_seconds = kill_timeouts(module.host.config).kill
        #: By job id, until the end of the run is stored.
        self.runs: dict[int, Run] = {}
        self._module = module
        self._recorder = Recorder(module)
        self._around = Surroundings(
            module, self._recorder, OutputRoom(module), self._channel, kill_seconds, self._forget
        )
        self._by_serial: dict[int, RealRun] = {}
        self._last_serial = 0
        self._channels: dict[int, Channel] = {}
        self._lost: dict[int, str] = {}
        self._drained: asyncio.Event | None = None
        Peer(module, "overlay.members", self._on_membership)
        Peer(module, "job-manager.exec", self._on_orders, greeting=self._greeting)
        module.listen(LOADED, lambda _: self._recorder.flush_soon())

    async def drain(self) -> None:
        """End the runs, and wait until that is recorded."""
        self._drained = asyncio.Event()
        for run in self.runs.values():
            self._cancel(run)
        limit = min(self._around.kill_seconds, 20) + _LAST_REPORT_SECONDS
        timer = self._module.after(limit, self._drained.set)
        if self.runs:
            await self._drained.wait()
        timer.cancel()
        if self.runs:
            sessions = [channel.session for channel in self._channels.values()]
            self._module.publish("job-exec.abandon", {"sessions": sessions})

    def _cancel(self, run: Run) -> None:
        run.fail("job execution is shutting down", "cancel")
        run.terminate(signal.SIGTERM)

    def _greeting(self) -> dict[str, Any]:
        return {"jobs": [run.key for run in self.runs.values()]}

    def _forget(self, run: Run) -> None:
        if self.runs.get(run.order.jobid) is run:
            del self.runs[run.order.jobid]
        if isinstance(run, RealRun):
            del self._by_serial[run.serial]
        if self._drained and not self.runs:
            self._drained.set()

    # The job manager

    def _on_orders(self, orders: list[tuple[Any, ...]]) -> None:
        for name, jobid, *details in orders:
            if name == "start":
                self._start(Order(jobid, *details))
            elif run := self.runs.get(jobid):
                getattr(run, name)(*details)

    def _start(self, order: Order) -> None:
        run: Run
        if simulation := order.spec.conduct.simulation:
            run = SimulatedRun(order, self._around, *simulation)
        else:
            self._last_serial += 1
            run = self._by_serial[self._last_serial] = RealRun(
                order, self._around, self._last_serial
            )
        self.runs[order.jobid] = run
        if self._drained:
            self._cancel(run)
        for share in order.shares if self._lost else ():
            if share.rank in self._lost:
                self._node_failed(share.rank, self._lost[share.rank])

    # The nodes

    def _channel(self, rank: int) -> Channel:
        if rank not in self._channels:
            self._channels[rank] = Channel(self._module, rank, self._on_reports, self._node_failed)
        return self._channels[rank]

    def _on_reports(self, rank: int, reports: list[list[Any]]) -> None:
        for name, serial, *details in reports:
            if run := self._by_serial.get(serial):
                run.on_report(rank, name, details)

    def _on_membership(self, change: dict[str, Any]) -> None:
        for rank in change["lost"]:
            self._lost[rank] = f"its broker was lost: {change['why'][rank]}"
            self._node_failed(rank, self._lost[rank])
        for rank in change["up"]:
            self._lost.pop(rank, None)
            if channel := self._channels.get(rank):
                channel.attach()

    def _node_failed(self, rank: int, reason: str) -> None:
        if channel := self._channels.pop(rank, None):
            channel.close()
            for run in [run for run in self._by_serial.values() if rank in run.parts]:
                run.node_failed(rank, reason)
