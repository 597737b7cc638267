"""What has happened to nodes since the module was loaded (RFC 44).

``resource.journal {follow}`` is a stream of ``{events}``. An item with none marks the end of the
past. Only the latest events are kept; a reader that falls behind them fails.
"""

import asyncio
import errno
from collections import deque
from collections.abc import AsyncIterator, Callable
from itertools import islice
from typing import Any

from flux_common.module import Request, stream

_KEPT = 100_000
_PER_ITEM = 1000


class NodeJournal:
    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._events: deque[dict[str, Any]] = deque(maxlen=_KEPT)
        self._posted = 0
        self._grown = asyncio.Event()

    def post(self, name: str, **context: Any) -> None:
        self._events.append({"timestamp": self._now(), "name": name, "context": context})
        self._posted += 1
        self._grown.set()
        self._grown = asyncio.Event()

    @stream("resource.journal")
    async def _read(self, request: Request) -> AsyncIterator[dict[str, Any]]:
        sent, caught_up = self._posted - len(self._events), False
        while True:
            at = sent - (self._posted - len(self._events))
            if at < 0:
                raise OSError(errno.EOVERFLOW, f"the reader fell more than {_KEPT} events behind")
            if events := list(islice(self._events, at, at + _PER_ITEM)):
                sent += len(events)
                yield {"events": events}
            elif caught_up:
                await self._grown.wait()
            elif request.get("follow", bool, False):
                caught_up = True
                yield {"events": []}
            else:
                return
