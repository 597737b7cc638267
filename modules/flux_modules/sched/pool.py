"""The nodes, what running jobs have of them, and where a demand fits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from flux_common.formats import bitset
from flux_common.formats.allocation import Share, Shares
from flux_common.formats.jobspec.constraints import Constraint, matching_ranks
from flux_common.formats.jobspec.spec import Demand
from flux_modules.sched.free_counts import FreeCounts, NodeSets, add, lowest_ranks, move, slots_in


@dataclass(slots=True, eq=False)
class NodeAvailability:
    #: All that the node has, as ids and as counts.
    whole: Share
    capacity: FreeCounts
    #: The cores and GPUs that are free, as bit sets.
    cores: int
    gpus: int
    free: FreeCounts


class Grant(NamedTuple):
    demand: Demand
    shares: Shares
    #: When its time limit runs out, or infinity.
    end: float


def memory_of(share: Share, demand: Demand) -> int:
    # A share that was read back from its R has no count of slots, so this goes by its cores.
    return 0 if demand.exclusive else share.cores.bit_count() // demand.cores * demand.memory


class Pool:
    def __init__(self) -> None:
        self.nodes: dict[int, NodeAvailability] = {}
        self.grants: dict[int, Grant] = {}
        #: The nodes by what is free on them now, and by what they have in all.
        self.free: NodeSets = {}
        self.capacities: NodeSets = {}
        #: Bit sets of ranks. A rank is up if it is online and not drained, and only then is used.
        self.everything = self.online = self.drained = self.up = 0
        self._with_property: dict[str, int] = {}
        self._on_host: dict[str, list[int]] = {}
        # A long list of hosts is slow to match, and a whole sweep may name the same one.
        self.ranks_meeting = lru_cache(maxsize=1024)(self._ranks_meeting)

    def define(self, nodes: Iterable[tuple[Share, int]], forget: bool) -> None:
        """Add nodes, each with its memory, or change them. Running jobs keep what they have."""
        known = {} if forget else {r: (n.whole, n.capacity.memory) for r, n in self.nodes.items()}
        known |= {share.rank: (share, memory) for share, memory in nodes}
        self.nodes, self.capacities, self._with_property, self._on_host = {}, {}, {}, {}
        self.everything = 0
        self.ranks_meeting.cache_clear()
        for rank, (share, memory) in sorted(known.items()):
            free = FreeCounts(share.cores.bit_count(), share.gpus.bit_count(), memory, True)
            self.nodes[rank] = NodeAvailability(share, free, share.cores, share.gpus, free)
            self._on_host.setdefault(share.host, []).append(rank)
            bit = 1 << rank
            self.everything |= bit
            add(self.capacities, free, bit)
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
        for free, ranks in self.free.items():  # noqa: SIM110 (a generator is slower)
            if free.cores and ranks & up:
                return True
        return False

    def take(self, jobid: int, grant: Grant) -> None:
        self.grants[jobid] = grant
        demand = grant.demand
        for share in grant.shares:
            if node := self.nodes.get(share.rank):
                node.cores = cores = node.cores & ~share.cores
                node.gpus = gpus = node.gpus & ~share.gpus
                memory = node.free.memory - (demand.memory and memory_of(share, demand))
                free = FreeCounts(cores.bit_count(), gpus.bit_count(), memory, False)
                move(self.free, 1 << share.rank, node.free, free)
                node.free = free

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
                memory = node.free.memory + (demand.memory and memory_of(share, demand))
                free = FreeCounts(cores.bit_count(), gpus.bit_count(), memory, cores == whole.cores)
                move(self.free, bit, node.free, free)
                node.free = free
                gained |= bit
        return gained

    def match(self, demand: Demand, ranks: int, limits: Sequence[NodeSets] = ()) -> Shares | None:
        """Find shares on ``ranks``, taking from no node more than any of ``limits`` has for it.

        The emptiest nodes go first, which spreads small jobs and keeps wide ones on few nodes.
        """
        ranks &= self.up
        least = demand.slots if demand.nodes else 1
        #: The nodes that can take each number of slots.
        offers: dict[int, int] = {}
        for free, members in self.free.items():
            if (
                free.cores
                and (members := members & ranks)
                and (n := slots_in(free, demand)) >= least
            ):
                offers[n] = offers[n] | members if n in offers else members
        for limit in limits:
            offers = _within(offers, limit, demand, least)
        if not offers:
            return None
        if (demand.nodes or demand.slots) == 1:
            best = offers[max(offers)]
            return (self._share_of((best & -best).bit_length() - 1, least, demand),)
        missing = least * demand.nodes or demand.slots
        if sum((least if demand.nodes else n) * m.bit_count() for n, m in offers.items()) < missing:
            return None
        shares = []
        for slots in sorted(offers, reverse=True):
            each = least if demand.nodes else slots
            for rank in lowest_ranks(offers[slots], -(-missing // each)):
                shares.append(self._share_of(rank, min(each, missing), demand))
                missing -= each
            if missing <= 0:
                break
        return tuple(sorted(shares))

    def _share_of(self, rank: int, slots: int, demand: Demand) -> Share:
        node = self.nodes[rank]
        cores, gpus = node.cores, node.gpus
        if not demand.exclusive:
            count = slots * demand.cores
            cores = cores & -cores if count == 1 else bitset.lowest(cores, count)
            gpus = bitset.lowest(gpus, slots * demand.gpus) if demand.gpus else 0
        return Share(rank, node.whole.host, cores, gpus, slots, node.whole.properties)


def _within(offers: dict[int, int], limit: NodeSets, demand: Demand, least: int) -> dict[int, int]:
    """The offers, with each node cut down to the slots that ``limit`` has for it."""
    allowed: dict[int, int] = {}
    for free, members in limit.items():
        if (slots := slots_in(free, demand)) >= least:
            allowed[slots] = allowed.get(slots, 0) | members
    within: dict[int, int] = {}
    for most, members in allowed.items():
        for slots, ranks in offers.items():
            if both := ranks & members:
                within[min(slots, most)] = within.get(min(slots, most), 0) | both
    return within
