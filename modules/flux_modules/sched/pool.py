"""The nodes, what running jobs have of them, and where a demand fits."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from flux_common.formats import bitset
from flux_common.formats.allocation import Share, Shares
from flux_common.formats.jobspec.constraints import Constraint, matching_ranks
from flux_common.formats.jobspec.spec import Demand
from flux_modules.sched.free_counts import Room, Rooms, add, lowest_ranks, move, slots_in


@dataclass(slots=True, eq=False)
class Node:
    whole: Share
    capacity: Room
    #: The cores and GPUs that are free, as bit sets.
    cores: int
    gpus: int
    room: Room


class Grant(NamedTuple):
    demand: Demand
    shares: Shares
    #: When its time limit runs out, or infinity.
    end: float


def memory_of(share: Share, demand: Demand) -> int:
    # Not by share.slots, which a share that was read back from its R lacks.
    return 0 if demand.exclusive else share.cores.bit_count() // demand.cores * demand.memory


class Pool:
    def __init__(self) -> None:
        self.nodes: dict[int, Node] = {}
        self.grants: dict[int, Grant] = {}
        #: What is free on each node now, and what is on it in all.
        self.free: Rooms = {}
        self.capacities: Rooms = {}
        #: Bit sets of ranks. Only those that are up are given out.
        self.everything = self.online = self.drained = self.up = 0
        self._with_property: dict[str, int] = {}
        self._on_host: dict[str, list[int]] = {}
        # A long list of hosts is slow to match, and a whole sweep may name the same one.
        self.ranks_meeting = lru_cache(maxsize=1024)(self._ranks_meeting)

    def define(self, nodes: Iterable[tuple[Share, int]], forget: bool) -> None:
        """Add nodes, each with its memory, or change them. Running jobs keep what they have."""
        known = {} if forget else {r: (n.whole, n.capacity[2]) for r, n in self.nodes.items()}
        known |= {share.rank: (share, memory) for share, memory in nodes}
        self.nodes, self.capacities, self._with_property, self._on_host = {}, {}, {}, {}
        self.everything = 0
        self.ranks_meeting.cache_clear()
        for rank, (share, memory) in sorted(known.items()):
            room = (share.cores.bit_count(), share.gpus.bit_count(), memory, True)
            self.nodes[rank] = Node(share, room, share.cores, share.gpus, room)
            self._on_host.setdefault(share.host, []).append(rank)
            bit = 1 << rank
            self.everything |= bit
            add(self.capacities, room, bit)
            for name in share.properties:
                self._with_property[name] = self._with_property.get(name, 0) | bit
        self.free = dict(self.capacities)
        grants, self.grants = self.grants, {}
        for jobid, grant in grants.items():
            self.take(jobid, grant)
        self.set_states(self.online, self.drained)

    def set_states(self, online: int, drained: int) -> None:
        self.online, self.drained = online, drained
        self.up = self.everything & online & ~drained

    def _ranks_meeting(self, constraint: Constraint) -> int:
        if not constraint:
            return self.everything
        return matching_ranks(
            constraint,
            self.everything,
            lambda name: self._with_property.get(name, 0),
            lambda host: sum(1 << rank for rank in self._on_host.get(host, ())),
        )

    def has_free_core(self) -> bool:
        up = self.up
        for room, ranks in self.free.items():  # noqa: SIM110 (a generator is slower)
            if room[0] and ranks & up:
                return True
        return False

    def take(self, jobid: int, grant: Grant) -> None:
        self.grants[jobid] = grant
        demand = grant.demand
        for share in grant.shares:
            if node := self.nodes.get(share.rank):
                node.cores = cores = node.cores & ~share.cores
                node.gpus = gpus = node.gpus & ~share.gpus
                memory = node.room[2] - memory_of(share, demand) if demand.memory else node.room[2]
                room = (cores.bit_count(), gpus.bit_count(), memory, False)
                move(self.free, 1 << share.rank, node.room, room)
                node.room = room

    def give_back(self, jobid: int) -> int:
        """Returns the bit set of the ranks that have gained."""
        if not (grant := self.grants.pop(jobid, None)):
            return 0
        gained, demand = 0, grant.demand
        for share in grant.shares:
            if node := self.nodes.get(share.rank):
                whole, bit = node.whole, 1 << share.rank
                node.cores = cores = node.cores | share.cores & whole.cores
                node.gpus = gpus = node.gpus | share.gpus & whole.gpus
                memory = node.room[2] + memory_of(share, demand) if demand.memory else node.room[2]
                room = (cores.bit_count(), gpus.bit_count(), memory, cores == whole.cores)
                move(self.free, bit, node.room, room)
                node.room = room
                gained |= bit
        return gained

    def set_end(self, jobid: int, expiration: float) -> None:
        if grant := self.grants.get(jobid):
            self.grants[jobid] = grant._replace(end=expiration or math.inf)

    def match(self, demand: Demand, ranks: int, limits: Sequence[Rooms] = ()) -> Shares | None:
        """Find room on ``ranks``, taking from no node more than any of ``limits`` has for it.

        The emptiest nodes go first, which spreads small jobs and keeps wide ones on few nodes.
        """
        ranks &= self.up
        least = demand.slots if demand.nodes else 1
        #: The nodes that have room for each number of slots.
        offers: dict[int, int] = {}
        for room, members in self.free.items():
            if room[0] and (members := members & ranks) and (n := slots_in(room, demand)) >= least:
                offers[n] = offers[n] | members if n in offers else members
        for limit in limits:
            offers = _within(offers, limit, demand, least)
        if not offers:
            return None
        if (demand.nodes or demand.slots) == 1:
            best = offers[max(offers)]
            return (self._carve((best & -best).bit_length() - 1, least, demand),)
        missing = least * demand.nodes or demand.slots
        if sum((least if demand.nodes else n) * m.bit_count() for n, m in offers.items()) < missing:
            return None
        shares = []
        for slots in sorted(offers, reverse=True):
            each = least if demand.nodes else slots
            for rank in lowest_ranks(offers[slots], -(-missing // each)):
                shares.append(self._carve(rank, min(each, missing), demand))
                missing -= each
            if missing <= 0:
                break
        return tuple(sorted(shares))

    def _carve(self, rank: int, slots: int, demand: Demand) -> Share:
        node = self.nodes[rank]
        cores, gpus = node.cores, node.gpus
        if not demand.exclusive:
            count = slots * demand.cores
            cores = cores & -cores if count == 1 else bitset.lowest(cores, count)
            gpus = bitset.lowest(gpus, slots * demand.gpus) if demand.gpus else 0
        return Share(rank, node.whole.host, cores, gpus, slots, node.whole.properties)


def _within(offers: dict[int, int], limit: Rooms, demand: Demand, least: int) -> dict[int, int]:
    allowed: dict[int, int] = {}
    for room, members in limit.items():
        if (slots := slots_in(room, demand)) >= least:
            allowed[slots] = allowed.get(slots, 0) | members
    within: dict[int, int] = {}
    for most, members in allowed.items():
        for slots, ranks in offers.items():
            if both := ranks & members:
                within[min(slots, most)] = within.get(min(slots, most), 0) | both
    return within
