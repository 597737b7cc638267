"""job-exec on each node: the far end of rank 0's channel, in front of the launcher.

It numbers and keeps the launcher's reports, and passes orders on, without reading either.
``flux_common.protocol.channel`` describes the conversation.
"""

import errno
from typing import Any

from flux_common.module import Module, Request, event, request, stream
from flux_common.protocol.channel import AbandonSessions, Attach, Broadcast, OrderBatch, ReportBatch
from flux_common.protocol.messages import decoded
from flux_common.protocol.sequence import Sequence
from flux_modules.launcher_process import LauncherProcess


class Agent:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._session = 0
        self._attaches = 0
        self._sequence: Sequence[bytes] = Sequence()
        self._launcher: LauncherProcess | None = None
        self._stream: Request | None = None

    async def stop(self) -> None:
        if self._launcher:
            await self._launcher.stop()

    @stream("job-exec.attach")
    def _attach(self, request: Request) -> None:
        attach = decoded(Attach, request.payload)
        if attach.session != self._session:
            if attach.again:
                raise OSError(errno.ESTALE, "its launcher has ended")
            self._dismiss()
            self._session, self._sequence = attach.session, Sequence()
            self._launcher = LauncherProcess(self._module, self._on_reports, self._on_death)
        elif not self._launcher:
            raise OSError(errno.ESTALE, "its launcher has ended")
        elif attach.attempt < self._attaches:
            raise OSError(errno.EALREADY, "rank 0 has attached again since")
        self._stream, self._attaches = request, attach.attempt
        self._sequence.release(attach.received)
        self._send(0, b"")
        for number, reports in self._sequence.held():
            self._send(number, reports)

    @request("job-exec.orders")
    def _on_orders(self, request: Request) -> None:
        batch = decoded(OrderBatch, request.payload)
        if batch.session != self._session or not self._launcher:
            return
        self._acknowledged(batch)
        if self._sequence.accept(batch.number, len(batch.orders)):
            self._pass_on(batch.orders)
            if self._sequence.ack_due:
                self._send(0, b"")

    @event("job-exec.abandon")
    def _on_abandon(self, payload: Any) -> None:
        if self._session in decoded(AbandonSessions, payload).sessions:
            self._dismiss()

    @event("job-exec.broadcast")
    def _on_broadcast(self, payload: Any) -> None:
        broadcast = decoded(Broadcast, payload)
        if self._launcher and self._session in broadcast.sessions:
            self._pass_on(broadcast.orders)

    def _acknowledged(self, batch: OrderBatch) -> None:
        self._sequence.release(batch.acknowledged)

    def _pass_on(self, orders: bytes) -> None:
        assert self._launcher
        self._launcher.send(orders)

    def _dismiss(self) -> None:
        if self._launcher:
            self._launcher.dismiss()
            self._on_death()

    def _on_reports(self, reports: bytes) -> None:
        self._send(self._sequence.number(reports, len(reports)), reports)

    def _send(self, number: int, reports: bytes) -> None:
        if self._stream:
            self._stream.reply(ReportBatch(number, self._sequence.acknowledge(), reports))

    def _on_death(self) -> None:
        self._launcher = None
        if self._stream:
            self._stream.fail(OSError(errno.ESTALE, "its launcher has died"))
