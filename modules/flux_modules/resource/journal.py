"""What has happened to nodes since the module was loaded (RFC 44).

``resource.journal {follow}`` is a stream of ``{events}``. An item with none marks the end of the
past. Only the latest events are kept; a reader that falls behind them fails. In a served instance
the past leaves out the nodes that have left, though a reader that follows sees them go.
"""

import asyncio
import errno
from collections import deque
from collections.abc import AsyncIterator, Callable, Set
from typing import Any, NamedTuple

from flux_common.formats.hostlist import Hostlist
from flux_common.formats.idset import IDset
from flux_common.module import Request, stream

_KEPT = 100_000
_PER_ITEM = 1000


class _Entry(NamedTuple):
    timestamp: float
    name: str
    context: dict[str, Any]
    #: The hosts of the ranks that it is about, if it is to be forgotten with them.
    hosts: dict[int, str]

    def event(self) -> dict[str, Any]:
        context = self.context
        if hosts := self.hosts:
            nodelist = Hostlist(hosts[rank] for rank in sorted(hosts)).encode()
            context = {"idset": str(IDset(hosts)), "nodelist": nodelist} | context
        return {"timestamp": self.timestamp, "name": self.name, "context": context}


class NodeJournal:
    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._past: deque[_Entry] = deque(maxlen=_KEPT)
        #: What each reader has yet to be sent.
        self._unread: dict[Request, deque[_Entry]] = {}
        self._grown = asyncio.Event()

    def post(self, name: str, hosts: dict[int, str] | None = None, /, **context: Any) -> None:
        """With ``hosts``, by rank, the event gets an ``idset`` and a ``nodelist``."""
        entry = _Entry(self._now(), name, context, hosts or {})
        for entries in (self._past, *self._unread.values()):
            entries.append(entry)
        self._grown.set()
        self._grown = asyncio.Event()

    def forget(self, ranks: Set[int]) -> None:
        past: deque[_Entry] = deque(maxlen=_KEPT)
        for entry in self._past:
            if entry.hosts.keys().isdisjoint(ranks):
                past.append(entry)
            elif rest := {rank: host for rank, host in entry.hosts.items() if rank not in ranks}:
                past.append(entry._replace(hosts=rest))
        self._past = past

    @stream("resource.journal")
    async def _read(self, request: Request) -> AsyncIterator[dict[str, Any]]:
        unread = self._unread[request] = deque(self._past, maxlen=_KEPT + 1)
        caught_up = False
        try:
            while len(unread) <= _KEPT:
                if count := min(len(unread), _PER_ITEM):
                    yield {"events": [unread.popleft().event() for _ in range(count)]}
                elif caught_up:
                    await self._grown.wait()
                elif request.get("follow", bool, False):
                    caught_up = True
                    yield {"events": []}
                else:
                    return
        finally:
            del self._unread[request]
        raise OSError(errno.EOVERFLOW, f"the reader fell more than {_KEPT} events behind")
