"""job-exec on rank 0: obeys the job manager, and keeps the channels to the nodes.

``job-exec.vacate {rank}`` comes from a broker that is about to leave. Its runs are interrupted, and
then it is told whether the whole instance is ``ending``.
"""

import asyncio
import signal
from collections.abc import Iterable
from functools import partial
from typing import Any

from flux_common.formats.config.settings import kill_timeouts
from flux_common.module import LATER, Module, Request, Subscription, event, request
from flux_common.module.base import ENDING, LOADED
from flux_common.protocol import execution
from flux_common.protocol.channel import AbandonSessions
from flux_common.protocol.launcher import Report
from flux_common.protocol.membership import MembershipChange
from flux_common.protocol.messages import unreachable
from flux_modules.job_exec.channel import Channel
from flux_modules.job_exec.recorder import Recorder
from flux_modules.job_exec.runs.real_run import RealRun
from flux_modules.job_exec.runs.run import Run, RunServices, SimulatedRun

# When a broker gets SIGTERM, the same may be on its way to every task. We wait this long before we
# send our own, so that a task does not get two.
_OWN_SIGTERM_DELAY = 0.5
_INSTANCE_ENDING = execution.Setback("cancel", "the instance is ending", execution.Cause.END)
_UNLOADING = execution.Setback("cancel", "job execution is shutting down", execution.Cause.END)


class Coordinator:
    def __init__(self, module: Module) -> None:
        self._timeouts = kill_timeouts(module.host.config)
        #: By job id, until the end of the run is stored.
        self.runs: dict[int, Run] = {}
        self._module = module
        self._recorder = Recorder(module)
        self._services = RunServices(
            module,
            self._recorder,
            self._channel,
            self._timeouts.kill,
            "statedir" in module.host.attrs,
            self._forget,
        )
        self._by_serial: dict[int, RealRun] = {}
        self._last_serial = 0
        self._channels: dict[int, Channel] = {}
        self._lost: dict[int, str] = {}
        self._drained: asyncio.Event | None = None
        #: The ranks that have said that they are leaving, and those that wait to be told to.
        self._leaving: set[int] = set()
        self._vacating: dict[int, Request] = {}
        Subscription(module, "overlay.members", self._on_membership)
        Subscription(module, "job-manager.exec", self._on_orders, greeting=self._greeting)
        module.listen(LOADED, lambda _: self._recorder.flush_soon())

    async def drain(self) -> None:
        """End the runs, and wait until that is recorded."""
        self._drained = asyncio.Event()
        for run in list(self.runs.values()):
            self._interrupt(run)
        timer = self._module.after(self._timeouts.longest_end, self._drained.set)
        if self.runs:
            await self._drained.wait()
        timer.cancel()
        if self.runs:
            sessions = [channel.session for channel in self._channels.values()]
            self._module.publish("job-exec.abandon", AbandonSessions(sessions))

    def _interrupt(self, run: Run, number: int = signal.SIGTERM, delay: float = 0.0) -> None:
        setback = _INSTANCE_ENDING if self._module.host.ending else _UNLOADING
        run.guarded(run.interrupt, setback, number, delay)

    @event(ENDING)
    def _on_ending(self, payload: dict[str, int]) -> None:
        number = payload["signal"]
        delay = _OWN_SIGTERM_DELAY if number == signal.SIGTERM else 0.0
        for run in list(self.runs.values()):
            self._interrupt(run, number or signal.SIGTERM, delay)

    @request("job-exec.vacate")
    def _vacate(self, request: Request) -> Any:
        rank = request.get("rank", int)
        self._leaving.add(rank)
        self._module.send("resource.leaving", {"rank": rank})
        for run in self._runs_on(rank):
            self._evict(run, rank)
        self._vacating[rank] = request
        self._module.after(_OWN_SIGTERM_DELAY, partial(self._let_go, rank))
        return LATER

    def _evict(self, run: Run, rank: int) -> None:
        if not self._module.host.ending:
            host = next(share.host for share in run.order.shares if share.rank == rank)
            note = f"node failure on {host} (rank {rank}): its broker was told to end"
            setback = execution.Setback("node-failure", note, execution.Cause.END)
            run.guarded(run.interrupt, setback, signal.SIGTERM, _OWN_SIGTERM_DELAY)

    def _let_go(self, rank: int) -> None:
        if rank in self._vacating and self._runs_on(rank):
            self._module.after(_OWN_SIGTERM_DELAY, partial(self._let_go, rank))
        elif request := self._vacating.pop(rank, None):
            request.reply({"ending": self._module.host.ending})

    def _runs_on(self, rank: int) -> list[RealRun]:
        return [run for run in self._by_serial.values() if rank in run.launches]

    def _greeting(self) -> execution.KnownRuns:
        return execution.KnownRuns([run.key for run in self.runs.values()])

    def _forget(self, run: Run) -> None:
        if self.runs.get(run.order.jobid) is run:
            del self.runs[run.order.jobid]
        if isinstance(run, RealRun):
            del self._by_serial[run.serial]
        if self._drained and not self.runs:
            self._drained.set()

    # The job manager

    def _on_orders(self, orders: list[execution.RunOrder]) -> None:
        for order in orders:
            if isinstance(order, execution.StartRun):
                self._start(order)
            elif run := self.runs.get(order.jobid):
                match order:
                    case execution.SignalRun():
                        run.guarded(run.signal, order.number)
                    case execution.TerminateRun():
                        run.guarded(run.terminate, order.number)
                    case execution.MoveExpiration():
                        run.guarded(run.expire_at, order.expiration)
                    case _:
                        unreachable(order)

    def _start(self, order: execution.StartRun) -> None:
        run: Run
        if order.spec.exec_options.simulation:
            run = SimulatedRun(order, self._services)
        else:
            self._last_serial += 1
            run = self._by_serial[self._last_serial] = RealRun(
                order, self._services, self._last_serial
            )
        self.runs[order.jobid] = run
        run.guarded(run.begin)
        if self._drained:
            self._interrupt(run)
        for share in order.shares if self._lost or self._leaving else ():
            if share.rank in self._lost:
                self._node_failed(share.rank, self._lost[share.rank])
            elif share.rank in self._leaving:
                self._evict(run, share.rank)

    # The nodes

    def _channel(self, rank: int) -> Channel:
        if rank not in self._channels:
            self._channels[rank] = Channel(self._module, rank, self._on_reports, self._node_failed)
        return self._channels[rank]

    def _on_reports(self, rank: int, reports: Iterable[Report]) -> None:
        for report in reports:
            if run := self._by_serial.get(report.serial):
                run.on_report(rank, report)

    def _on_membership(self, change: MembershipChange) -> None:
        for rank in change.lost:
            self._leaving.discard(rank)
            self._lost[rank] = f"its broker was lost: {change.lost[rank]}"
            self._node_failed(rank, self._lost[rank])
        for rank in change.up:
            self._lost.pop(rank, None)
            if channel := self._channels.get(rank):
                channel.attach()

    def _node_failed(
        self, rank: int, reason: str, cause: execution.Cause = execution.Cause.NODE_LOST
    ) -> None:
        if channel := self._channels.pop(rank, None):
            channel.close()
            for run in self._runs_on(rank):
                run.guarded(run.node_failed, rank, reason, cause)
