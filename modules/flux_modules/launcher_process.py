"""A module's handle on a launcher, the helper process that starts tasks. See ``flux_launcher``."""

import asyncio
from collections.abc import Callable

from flux_common.module import Module
from flux_common.protocol.launcher import ENTRY
from flux_common.protocol.wire import dumps


class LauncherProcess:
    """``on_death`` runs if the launcher ends without being told to. Its tasks are gone by then."""

    def __init__(
        self, module: Module, on_reports: Callable[[bytes], None], on_death: Callable[[], None]
    ) -> None:
        self._on_death: Callable[[], None] | None = on_death
        self._gone = asyncio.Event()
        self._helper = module.host.machine.start_helper(ENTRY, on_reports, self._exited)
        self.send = self._helper.send
        self.send(dumps(dict(module.host.attrs)))

    def dismiss(self) -> None:
        """Have it kill its tasks and exit."""
        self._on_death = None
        self._helper.close()

    async def stop(self) -> None:
        self.dismiss()
        await self._gone.wait()

    def _exited(self) -> None:
        self._gone.set()
        if self._on_death:
            self._on_death()
