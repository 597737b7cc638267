"""The leader's list of its nodes, which it stores for the next leader.

A rank is *expected* from its admission until its broker says hello. Only a rank that is expected,
up or detached may say hello, so nothing need be remembered of those that were lost.

The KVS key holds the epoch, the next rank to give, and those three kinds of rank.
"""

import json
import syslog
from collections.abc import Callable
from typing import NamedTuple

from flux_broker.overlay.membership import Membership
from flux_common.errors import describe, invalid
from flux_common.formats.units import parse_fsd
from flux_common.module import Module
from flux_common.module.stored import read_stored
from flux_common.protocol.kvs import Change
from flux_common.protocol.membership import LEFT_IN_ORDER, Admission, BrokerInfo

_KEY = "checkpoint.nodes"
#: A node is stored as its rank and these fields. New ones go at the end.
_FIELDS = (
    *("host", "cores", "gpus", "memory", "life"),
    *("group", "group_size", "allocation", "ends_at", "idle_timeout"),
)
_RETRY_SECONDS = 1.0


class _Expected(NamedTuple):
    life: int
    #: By the loop's clock.
    deadline: float


def _row(rank: int, info: BrokerInfo) -> str:
    return json.dumps([rank, *(getattr(info, name) for name in _FIELDS)], separators=(",", ":"))


class Roster(Membership):
    _module: Module

    def __init__(self, grace_ticks: int, evict: Callable[[int], None]) -> None:
        super().__init__(grace_ticks, evict)
        self.epoch = 0
        self.next_rank = 1
        self._expected: dict[int, _Expected] = {}
        #: Each node as it is stored. Encoding them all for each change would take too long.
        self._rows: dict[int, str] = {}
        self._is_stored = False

    @property
    def awaits_nodes(self) -> bool:
        return bool(self._detached or self._expected)

    @property
    def detached_hosts(self) -> list[str]:
        return sorted({self._known[rank].host for rank in self._detached})

    async def restore(self, module: Module) -> None:
        """Begin a new epoch, in which the last leader's nodes are detached."""
        self._module = module
        try:
            if stored := await read_stored(module, _KEY):
                self.epoch, self.next_rank = int(stored["epoch"]), int(stored["next_rank"])
                for rank, life in stored["expected"]:
                    self._expect(rank, life)
                for rank, *values in stored["nodes"]:
                    info = BrokerInfo(**dict(zip(_FIELDS, values, strict=False)))
                    self._known[rank], self._rows[rank] = info, _row(rank, info)
                    self._detached[rank] = self._grace_ticks
        except (KeyError, TypeError, ValueError) as error:
            raise invalid(f"the KVS key {_KEY} is damaged: {error!r}") from None
        self.epoch += 1
        await module.rpc("kvs.commit", self._commit(sync=True))
        self._is_stored = True

    async def admit(self, size: int, life: int) -> Admission:
        """Returns once the ranks are on the disk, so that no later leader can give them again."""
        first, self.next_rank = self.next_rank, self.next_rank + size
        for rank in range(first, first + size):
            self._expect(rank, life)
        await self._module.rpc("kvs.commit", self._commit(sync=True))
        return Admission(first, size, life)

    def disband(self) -> None:
        """All nodes are about to be shut down, so the next leader is to wait for none."""
        if self._is_stored:
            self._is_stored = False
            self._module.send("kvs.commit", self._commit(sync=False, with_nodes=False))

    def joined(self, brokers: dict[int, BrokerInfo]) -> None:
        members = {}
        for rank, info in brokers.items():
            admitted = self._expected.get(rank) or self._known.get(rank)
            if rank and not (admitted and admitted.life == info.life):
                self._evict(rank)
                continue
            members[rank] = info
            if self._expected.pop(rank, None):
                self._log(f"{info.host} has joined as rank {rank}")
            if rank:
                self._rows[rank] = _row(rank, info)
                self._module.later(self._store)
        super().joined(members)

    def gone(self, lost: dict[int, str], detached: list[int]) -> None:
        super().gone(lost, detached)
        while self._lost:
            rank, why = self._lost.popitem()
            host = self._known.pop(rank).host
            self._log(f"{host} (rank {rank}) has left{f': {why}' * (why != LEFT_IN_ORDER)}")
            del self._rows[rank]
            self._module.later(self._store)

    def tick(self) -> None:
        super().tick()
        now = self._module.host.loop.time()
        for rank in [rank for rank, each in self._expected.items() if each.deadline < now]:
            del self._expected[rank]
            self._module.later(self._store)

    def _expect(self, rank: int, life: int) -> None:
        # The group's brokers may wait this long for each other, and as long again for us.
        patience = 2 * parse_fsd(self._module.host.attrs["broker.quorum-timeout"])
        self._expected[rank] = _Expected(life, self._module.host.loop.time() + patience)

    def _store(self) -> None:
        """This is asked for before any module hears of a node, so it is stored before its jobs."""
        if self._is_stored:
            self._module.call("kvs.commit", self._commit(sync=False), lambda _: None, self._retry)

    def _retry(self, error: OSError) -> None:
        self._module.log(syslog.LOG_DEBUG, f"cannot store {_KEY} yet: {describe(error)}")
        self._module.after(_RETRY_SECONDS, lambda: self._module.later(self._store))

    def _commit(self, sync: bool, with_nodes: bool = True) -> dict[str, object]:
        expected = [[rank, each.life] for rank, each in self._expected.items() if with_nodes]
        nodes = ",".join(self._rows.values()) if with_nodes else ""
        counts = f'"epoch":{self.epoch},"next_rank":{self.next_rank}'
        text = f'{{{counts},"expected":{json.dumps(expected)},"nodes":[{nodes}]}}'
        return {"changes": [(_KEY, Change.PUT.value, text.encode())], "sync": sync}

    def _log(self, text: str) -> None:
        self._module.host.log("overlay", syslog.LOG_INFO, text)
