"""A user's module, as its broker sees it. The other side is ``module_process``."""

import asyncio
import errno
import os
import signal
import syslog
from collections.abc import Callable

from flux_broker.loading.messages import REPORTS, Ended, Load, Running, Started
from flux_common.module import Host
from flux_common.protocol.messages import unreachable
from flux_common.protocol.wire import dumps, loads


class UserModule:
    """``on_exit`` runs once the process is gone, for whatever reason."""

    def __init__(
        self, host: Host, name: str, path: str, args: list[str], on_exit: Callable[[], object]
    ) -> None:
        self.name = name
        self.path = path
        self.running = self.stopping = False
        self._host = host
        self._on_exit = on_exit
        self._pid = 0
        self._failure: str | None = None
        self._settled = asyncio.Event()
        self._gone = asyncio.Event()
        order = dumps(Load(name, path, args, host.attrs["local-uri"]))
        self._helper = host.machine.start_helper(
            "flux_broker.loading.module_process", self._on_frame, self._exited
        )
        self._helper.send(order)

    async def started(self) -> None:
        await self._settled.wait()
        if not self.running:
            reason = "it was removed before it had started" if self.stopping else self._failure
            raise OSError(errno.EINVAL, reason or "its process ended before it had started")

    async def stop(self, kill: bool = False) -> None:
        """A process that does not end when it is asked to is killed after a few seconds."""
        self.stopping = True
        self._helper.close()
        if kill and self._pid:
            os.kill(self._pid, signal.SIGKILL)
        await self._gone.wait()

    def _on_frame(self, body: bytes) -> None:
        report = REPORTS.unpack(loads(body))
        match report:
            case Started():
                self._pid = report.pid
            case Running():
                self.running = True
                self._settled.set()
            case Ended():
                self._failure = report.failure
                if report.failure is None:
                    self.running = self.stopping = True
                self._helper.close()
            case _:
                unreachable(report)

    def _exited(self) -> None:
        self._pid = 0
        if self.running and not self.stopping:
            reason = self._failure or "its process died"
            self._host.log(self.name, syslog.LOG_ERR, f"module runtime failure: {reason}")
        self._on_exit()
        self._settled.set()
        self._gone.set()
