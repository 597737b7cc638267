"""The inventory, and which of it is online, drained or excluded.

    resource.status    -> {R, allocated: R, online, offline, exclude, drain: {ranks: details}}
    resource.drain     {targets, reason, mode: "add" | "update" | "overwrite" | "force-overwrite"}
    resource.undrain   {targets, reason, mode: "add" | "force"}
    resource.reload    {R, force}

``resource.acquire`` is the scheduler's stream, which starts once a quorum of brokers has joined.
Each item has the ``nodes`` that are new or have changed, as ``(share, memory)``; whether to
``forget`` all others; whether the inventory is ``whole``; and bit sets of the ranks that are
``online`` and ``drained``. Excluded nodes are left out.

The module takes the arguments ``noverify``, and ``monitor-force-up``, which counts every node as
online whether or not it has a broker.
"""

import asyncio
import errno
import json
import syslog
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from flux import _bits
from flux._errors import describe, invalid
from flux._jobs.allocation import Share, Shares, encode_r, shares_of
from flux._kvs_protocol import Change
from flux._module import Module, Peer, Request, event, request, stream
from flux._module.stored import read_stored
from flux.hostlist import Hostlist
from flux.idset import IDset
from flux.resource._config import ResourceConfig, parse_resource_config
from flux.resource._set import target_ranks
from flux_modules.resource import drains
from flux_modules.resource.drains import Drain
from flux_modules.resource.inventory import Inventory, Report, by_host_name, discrepancy
from flux_modules.resource.journal import Journal

_DRAINS_KEY = "checkpoint.drained"
_DRAIN_MODES = ("add", "update", "overwrite", "force-overwrite")
_MAX_REASON = 4096


def _mask(ranks: Iterable[int]) -> int:
    return _bits.from_idset(IDset(ranks))


def _ranks_text(ranks: list[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {IDset(ranks)}"


class Resource(Module):
    async def start(self, args: list[str]) -> None:
        await super().start([a for a in args if a not in ("noverify", "monitor-force-up")])
        self._force_up = "monitor-force-up" in args
        self._config = config = parse_resource_config(self.host.config)
        self._broker_hosts = list(Hostlist(self.host.attrs["hostlist"]))
        self._reports: dict[int, Report] = {}
        self._online = self._ever_online = 0
        self._subscribers: dict[Request, None] = {}
        self._one_at_a_time = asyncio.Lock()
        self._journal = Journal(self.now)
        self.serve(self._journal)
        self._drains = drains.decode(await read_stored(self, _DRAINS_KEY) or [])
        #: Drains for not matching the definition. They are found afresh by each load.
        self._mismatches: dict[int, Drain] = {}
        everyone = str(IDset(range(self.host.size)))
        self._journal.post(
            "restart", ranks=everyone, online="", nodelist=self.host.attrs["hostlist"]
        )
        method, defined = await self._definition(config)
        self._verifies = method == "configuration" and "noverify" not in args
        self._define(method, defined)
        if missing := target_ranks(config.exclude, self._hosts)[1]:
            self.log(syslog.LOG_WARNING, f"resource.exclude: there is no {','.join(missing[:8])}")
        Peer(self, "overlay.members", self._on_membership)

    def stats(self) -> dict[str, Any]:
        return {"nodes": len(self._inventory.nodes), "up": self._up().bit_count()}

    # The inventory

    async def _definition(self, config: ResourceConfig) -> tuple[str, Shares | None]:
        if config.nodes:
            return "configuration", by_host_name(config.nodes, self._broker_hosts)
        if config.path:
            return "configuration", by_host_name(await self._read(config.path), self._broker_hosts)
        if (inherited := self.host.attrs.get("resource.inherited")) and not config.rediscover:
            return "job-info", shares_of(json.loads(inherited))
        return "dynamic-discovery", None

    async def _read(self, path: str) -> Shares:
        content = self.host.loop.create_future()
        worker = self.host.machine.start_worker("resource")
        worker.submit(Path(path).read_bytes, content.set_result, content.set_exception)
        worker.close()
        try:
            return shares_of(json.loads(await content))
        except OSError as error:
            raise OSError(error.errno, f"resource.path: {describe(error)}") from None
        except (ValueError, RecursionError) as error:
            raise invalid(f"resource.path: {path}: {error}") from None

    def _define(self, method: str, defined: Shares | None) -> None:
        self._method, self._is_recorded = method, False
        self._hosts = dict(enumerate(self._broker_hosts))
        memory = dict(enumerate(json.loads(self.host.attrs.get("resource.memory", "[]"))))
        if defined is not None:
            self._hosts = {node.rank: node.host for node in defined}
        named = self._config.memory
        memory |= {rank: named[host] for rank, host in self._hosts.items() if host in named}
        self._inventory = Inventory(self.host.size, defined, memory)
        self._inventory.learn(self._reports)
        self._places = drains.places_of(self._hosts)
        self._everything = _mask(self._hosts)
        self._excluded = _mask(target_ranks(self._config.exclude, self._hosts)[0])
        #: The ranks that the scheduler has not heard of. None is all, in place of what it has.
        self._untold: dict[int, None] | None = None
        self._r_text = ""
        self._count_drains()

    def _r(self) -> str:
        if not self._r_text:
            expiration = float(self.host.attrs.get("resource.expiration", 0))
            nodes = tuple(sorted(self._inventory.nodes.values()))
            self._r_text = encode_r(nodes, 0.0, expiration)
        return self._r_text

    @event("instance.expiration")
    def _on_expiration(self, _: Any) -> None:
        self._r_text = ""
        self.send("kvs.commit", {"changes": [("resource.R", Change.PUT.value, self._r().encode())]})

    @request("resource.reload")
    async def _reload(self, request: Request) -> None:
        try:
            defined = shares_of(request.get("R", dict))
        except ValueError as error:
            raise invalid(str(error)) from None
        beyond = [node.rank for node in defined if node.rank >= self.host.size]
        if beyond and not request.get("force", bool, False):
            raise invalid(f"the instance has no {_ranks_text(beyond)}")
        self._verifies, self._mismatches = False, {}
        self._define("reload", defined)

    # Brokers

    def _up(self) -> int:
        return self._everything if self._force_up else self._online & self._everything

    def _on_membership(self, change: dict[str, Any]) -> None:
        gone, joined = _mask(change["lost"] + change["detached"]), _mask(change["up"])
        before, self._online = self._online, self._online & ~gone | joined
        self._ever_online |= gone | joined
        for name, ranks in (("offline", before & ~self._online), ("online", joined & ~before)):
            if ranks:
                self._journal.post(name, idset=_bits.to_idset(ranks))
        reports = change.get("down", {}) | change["up"]
        if changed := self._inventory.learn(reports):
            self._r_text = ""
            if self._untold is not None:
                self._untold |= dict.fromkeys(changed)
        for rank, report in reports.items():
            if self._verifies and self._reports.get(rank, {}).get("life") != report["life"]:
                self._verify(rank, report)
            self._reports[rank] = report
        self.later(self._publish)

    def _verify(self, rank: int, report: Report) -> None:
        node = self._inventory.nodes.get(rank)
        if node and (reason := discrepancy(node, report, self._config.verify)):
            self.log(syslog.LOG_ERR, f"draining: {reason}")
            self._mismatches[rank] = Drain(self.now(), reason)
            self._drained |= 1 << rank & ~self._excluded
            self._journal.post("drain", idset=str(rank), nodelist=node.host, reason=reason)

    # The scheduler

    @stream("resource.acquire")
    def _acquire(self, request: Request) -> None:
        self._subscribers[request] = None
        request.on_cancel = partial(self._subscribers.pop, request)
        self._untold = None
        self.later(self._publish)

    def _publish(self) -> None:
        inventory = self._inventory
        quorum = 1 if self._force_up else int(self.host.attrs["broker.quorum"])
        if self._ever_online.bit_count() < quorum:
            return
        if not self._is_recorded or (inventory.is_whole and not self._r_text):
            self.send(
                "kvs.commit", {"changes": [("resource.R", Change.PUT.value, self._r().encode())]}
            )
        if not self._is_recorded:
            self._is_recorded = True
            self._journal.post("resource-define", method=self._method)
        excluded = set(_bits.members(self._excluded))
        ranks = sorted(
            (inventory.nodes if self._untold is None else self._untold).keys() - excluded
        )
        update = {
            "nodes": [(inventory.nodes[rank], inventory.memory(rank)) for rank in ranks],
            "forget": self._untold is None,
            "whole": inventory.is_whole,
            "online": self._up() & ~self._excluded,
            "drained": self._drained,
        }
        self._untold = {}
        for subscriber in self._subscribers:
            subscriber.reply(update)

    # Draining

    def _drain_of(self, rank: int) -> Drain | None:
        return self._drains.get(self._places[rank]) or self._mismatches.get(rank)

    def _count_drains(self) -> None:
        places, stored = self._places, self._drains
        ranks = [rank for rank in places if places[rank] in stored] if stored else []
        self._drained = _mask([*ranks, *self._mismatches]) & ~self._excluded
        self.later(self._publish)

    def _targets(self, request: Request) -> list[int]:
        targets = request.get("targets", str)
        try:
            ranks, missing = target_ranks(targets, self._hosts)
        except ValueError as error:
            raise invalid(f"invalid targets: {error}") from None
        if missing and missing[0].isdecimal():
            raise invalid(f"idset is out of range: ranks are {_bits.to_idset(self._everything)}")
        if missing:
            raise invalid(f"invalid targets: invalid hosts: {Hostlist(missing)}")
        if not ranks:
            raise invalid("invalid targets: there are none")
        return ranks

    @request("resource.drain")
    async def _drain(self, request: Request) -> None:
        mode, reason = request.get("mode", str, "add"), request.get("reason", str, "")[:_MAX_REASON]
        if mode not in _DRAIN_MODES:
            raise invalid(f"a drain's mode is one of {', '.join(_DRAIN_MODES)}")
        async with self._one_at_a_time:
            ranks, new = self._targets(request), Drain(self.now(), reason)
            if excluded := _mask(ranks) & self._excluded:
                raise invalid(f"{_ranks_text(_bits.members(excluded))} excluded")
            if mode == "add" and (already := _mask(ranks) & self._drained):
                raise OSError(
                    errno.EEXIST, f"{_ranks_text(_bits.members(already))} already drained"
                )
            table = dict(self._drains)
            for rank in ranks:
                old = self._drain_of(rank)
                if not old or mode == "force-overwrite":
                    table[self._places[rank]] = new
                elif mode == "overwrite":
                    table[self._places[rank]] = Drain(old.timestamp, reason or old.reason)
            await self._commit("drain", ranks, reason, table)

    @request("resource.undrain")
    async def _undrain(self, request: Request) -> None:
        reason = request.get("reason", str, "")[:_MAX_REASON]
        async with self._one_at_a_time:
            ranks = self._targets(request)
            others = _mask(ranks) & ~self._drained
            if others and request.get("mode", str, "add") != "force":
                raise invalid(f"{_ranks_text(_bits.members(others))} not drained")
            table = dict(self._drains)
            for rank in ranks:
                table.pop(self._places[rank], None)
            await self._commit("undrain", ranks, reason, table)

    async def _commit(
        self, name: str, ranks: list[int], reason: str, table: dict[drains.Place, Drain]
    ) -> None:
        nodelist = Hostlist(self._hosts[rank] for rank in ranks).encode()
        change = (_DRAINS_KEY, Change.PUT.value, json.dumps(drains.encode(table)).encode())
        await self.rpc("kvs.commit", {"changes": [change]})
        self._drains = table
        if name == "undrain":
            for rank in ranks:
                self._mismatches.pop(rank, None)
        note = {"reason": reason} if reason else {}
        self._journal.post(name, idset=str(IDset(ranks)), nodelist=nodelist, **note)
        self._count_drains()

    # Status

    @request("resource.status")
    async def _status(self, _: Request) -> dict[str, Any]:
        try:
            allocated = await self.rpc("job-manager.allocated")
        except OSError as error:
            if error.errno != errno.ENOSYS:
                raise
            allocated = {}
        nodes = self._inventory.nodes
        used = tuple(
            nodes[rank]._replace(cores=allocated[rank][0], gpus=allocated[rank][1])
            for rank in sorted(allocated.keys() & nodes.keys())
        )
        drained: dict[Drain, list[int]] = {}
        for rank in _bits.members(self._drained):
            if drain := self._drain_of(rank):
                drained.setdefault(drain, []).append(rank)
        r = json.loads(self._r())
        if unknown := [rank for rank in self._hosts if rank not in nodes]:
            # A node that has never joined is listed, with nothing on it.
            blanks = (Share(rank, self._hosts[rank], 0, 0) for rank in unknown)
            r = json.loads(encode_r(tuple(sorted([*nodes.values(), *blanks]))))
        return {
            "R": r,
            "allocated": json.loads(encode_r(used)),
            "online": _bits.to_idset(self._up()),
            "offline": _bits.to_idset(self._everything & ~self._up()),
            "exclude": _bits.to_idset(self._excluded),
            "drain": {str(IDset(ranks)): drain._asdict() for drain, ranks in drained.items()},
        }
