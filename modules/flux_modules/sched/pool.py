"""Which cores and GPUs are free, as bit sets, and where a demand fits."""

from flux import _bits
from flux._jobs.allocation import Share, Shares
from flux._jobs.spec import Demand


def _slots_in(cores: int, gpus: int, demand: Demand) -> int:
    slots = cores.bit_count() // demand.cores
    return min(slots, gpus.bit_count() // demand.gpus) if demand.gpus else slots


class Pool:
    def __init__(self) -> None:
        self.nodes: dict[int, Share] = {}
        self.up = 0
        #: The cores and GPUs in use, by rank.
        self.used: dict[int, tuple[int, int]] = {}

    def take(self, shares: Shares) -> None:
        for share in shares:
            cores, gpus = self.used.get(share.rank, (0, 0))
            self.used[share.rank] = (cores | share.cores, gpus | share.gpus)

    def give_back(self, shares: Shares) -> None:
        for share in shares:
            cores, gpus = self.used.pop(share.rank)
            if cores != share.cores:
                self.used[share.rank] = (cores & ~share.cores, gpus & ~share.gpus)

    def never_fits(self, demand: Demand) -> bool:
        capacities = [_slots_in(node.cores, node.gpus, demand) for node in self.nodes.values()]
        if demand.nodes:
            return sum(slots >= demand.slots for slots in capacities) < demand.nodes
        return sum(capacities) < demand.slots

    def match(self, demand: Demand) -> Shares | None:
        """Prefer the emptiest nodes, which spreads small jobs and keeps wide ones on few nodes."""
        candidates = []
        for rank, node in self.nodes.items():
            cores, gpus = self.used.get(rank, (0, 0))
            if self.up >> rank & 1 and not (demand.exclusive and cores):
                cores, gpus = node.cores & ~cores, node.gpus & ~gpus
                if (room := _slots_in(cores, gpus, demand)) >= (
                    demand.slots if demand.nodes else 1
                ):
                    candidates.append((-room, rank, cores, gpus))
        shares, missing = [], demand.slots * (demand.nodes or 1)
        for room, rank, cores, gpus in sorted(candidates):
            slots = demand.slots if demand.nodes else min(-room, missing)
            if not demand.exclusive:
                cores = _bits.lowest(cores, slots * demand.cores)
                gpus = _bits.lowest(gpus, slots * demand.gpus)
            shares.append(Share(rank, self.nodes[rank].host, cores, gpus, slots))
            missing -= slots
            if not missing:
                return tuple(sorted(shares))
        return None
