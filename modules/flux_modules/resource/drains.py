"""Which nodes are drained, since when and why.

    resource.drain     {targets, reason, mode: "add" | "update" | "overwrite" | "force-overwrite"}
    resource.undrain   {targets, reason, mode: "add" | "force"}

A drain belongs to a host, not a rank, so it still applies in a later allocation, even after one
that lacked that host. Brokers that share a host are told apart by their order on it.
"""

import asyncio
import errno
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from flux_common.errors import invalid
from flux_common.formats import bitset
from flux_common.formats.hostlist import Hostlist
from flux_common.formats.idset import IDset
from flux_common.module import Module, Request, request
from flux_common.module.stored import read_stored
from flux_common.protocol.kvs import MAX_REASON, Change
from flux_modules.resource.journal import NodeJournal
from flux_modules.resource.layout import HostCopy, HostLayout, mask, ranks_text

_KEY = "checkpoint.drained"
_MODES = ("add", "update", "overwrite", "force-overwrite")


class Drain(NamedTuple):
    timestamp: float
    reason: str


class Drains:
    def __init__(self, module: Module, journal: NodeJournal, on_change: Callable[[], None]) -> None:
        #: The bit set of the drained ranks.
        self.ranks = 0
        self._module = module
        self._journal = journal
        self._on_change = on_change
        self._layout = HostLayout({}, "")
        self._stored: dict[HostCopy, Drain] = {}
        #: The ranks that do not match their definition. These drains are not stored.
        self._mismatches: dict[int, Drain] = {}
        self._one_at_a_time = asyncio.Lock()

    async def restore(self) -> None:
        for entry in await read_stored(self._module, _KEY) or ():
            copies = ((host, entry["copy"]) for host in Hostlist(entry["hosts"]))
            self._stored |= dict.fromkeys(copies, Drain(entry["timestamp"], entry["reason"]))

    def apply_to(self, layout: HostLayout) -> None:
        self._layout, self._mismatches = layout, {}
        self._recount()

    def add_mismatch(self, rank: int, reason: str) -> None:
        self._mismatches[rank] = Drain(self._module.now(), reason)
        self.ranks |= 1 << rank & ~self._layout.excluded
        self._post("drain", [rank], reason)
        self._on_change()

    def details(self) -> dict[str, Any]:
        """Each time and reason, under the idset of the ranks that have it."""
        alike: dict[Drain, list[int]] = {}
        for rank in bitset.members(self.ranks):
            if drain := self._drain_of(rank):
                alike.setdefault(drain, []).append(rank)
        return {str(IDset(ranks)): drain._asdict() for drain, ranks in alike.items()}

    def _drain_of(self, rank: int) -> Drain | None:
        return self._stored.get(self._layout.host_copies[rank]) or self._mismatches.get(rank)

    def _recount(self) -> None:
        layout = self._layout
        ranks = [rank for rank, copy in layout.host_copies.items() if copy in self._stored]
        self.ranks = mask([*ranks, *self._mismatches]) & ~layout.excluded
        self._on_change()

    def _post(self, name: str, ranks: list[int], reason: str) -> None:
        hosts = self._layout.hosts
        nodelist = Hostlist(hosts[rank] for rank in ranks if rank in hosts).encode()
        note = {"reason": reason} if reason else {}
        self._journal.post(name, idset=str(IDset(ranks)), nodelist=nodelist, **note)

    @request("resource.drain")
    async def _drain(self, request: Request) -> None:
        mode, reason = request.get("mode", str, "add"), request.get("reason", str, "")[:MAX_REASON]
        if mode not in _MODES:
            raise invalid(f"a drain's mode is one of {', '.join(_MODES)}")
        async with self._one_at_a_time:
            layout, new = self._layout, Drain(self._module.now(), reason)
            ranks = layout.resolve(request.get("targets", str))
            if excluded := mask(ranks) & layout.excluded:
                raise invalid(f"{ranks_text(excluded)} excluded")
            if mode == "add" and (already := mask(ranks) & self.ranks):
                raise OSError(errno.EEXIST, f"{ranks_text(already)} already drained")
            table = dict(self._stored)
            for rank in ranks:
                old = self._drain_of(rank)
                if not old or mode == "force-overwrite":
                    table[layout.host_copies[rank]] = new
                elif mode == "overwrite":
                    table[layout.host_copies[rank]] = Drain(old.timestamp, reason or old.reason)
            await self._store(table)
            self._post("drain", ranks, reason)
            self._recount()

    @request("resource.undrain")
    async def _undrain(self, request: Request) -> None:
        reason = request.get("reason", str, "")[:MAX_REASON]
        async with self._one_at_a_time:
            ranks = self._layout.resolve(request.get("targets", str))
            if (others := mask(ranks) & ~self.ranks) and request.get("mode", str, "") != "force":
                raise invalid(f"{ranks_text(others)} not drained")
            gone = {self._layout.host_copies[rank] for rank in ranks}
            await self._store({at: drain for at, drain in self._stored.items() if at not in gone})
            for rank in ranks:
                self._mismatches.pop(rank, None)
            self._post("undrain", ranks, reason)
            self._recount()

    async def _store(self, table: dict[HostCopy, Drain]) -> None:
        hosts: dict[tuple[int, Drain], list[str]] = {}
        for (host, copy), drain in table.items():
            hosts.setdefault((copy, drain), []).append(host)
        entries = [
            {"hosts": Hostlist(names).encode(), "copy": copy, **drain._asdict()}
            for (copy, drain), names in hosts.items()
        ]
        change = (_KEY, Change.PUT.value, json.dumps(entries).encode())
        await self._module.rpc("kvs.commit", {"changes": [change]})
        self._stored = table
