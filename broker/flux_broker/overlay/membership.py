"""Who is in the instance: each broker's ``Routes`` to the ranks below it, and rank 0's own list.

``flux_common.protocol.membership`` says when a rank is up, detached or lost.
"""

from collections.abc import Callable

from flux_broker.overlay.link import Link
from flux_common.protocol.membership import BrokerInfo, MembershipChange


def _recency(info: BrokerInfo) -> tuple[float, int]:
    return info.started, -info.path


class Routes:
    """Which link leads to each rank below a broker, as the links have reported it.

    News of one rank may come by two paths, in either order: a broker that gave up on a slow
    ancestor has joined a higher one by the time the slow one passes its hello on. So the news has
    a ``path``, with a bit for each level of the tree that it has come through. Brokers only move
    up, which clears a bit and changes none above it, so the smaller number is the later path.
    """

    def __init__(self, level: int) -> None:
        self.links: dict[int, Link] = {}
        self.brokers: dict[int, BrokerInfo] = {}
        self._level_bit = 1 << level

    def add(self, link: Link, brokers: dict[int, BrokerInfo]) -> dict[int, BrokerInfo]:
        """Route these ranks by ``link``. Returns those for which that is not stale news."""
        news = {}
        for rank, info in brokers.items():
            info = info._replace(path=info.path | self._level_bit)
            if self.links.get(rank, link) is link or _recency(info) >= _recency(self.brokers[rank]):
                self.links[rank] = link
                self.brokers[rank] = news[rank] = info
        return news

    def remove(self, link: Link, ranks: list[int]) -> list[int]:
        """Forget those of the ranks that ``link`` leads to. The others have moved elsewhere."""
        removed = [rank for rank in ranks if self.links.get(rank) is link]
        for rank in removed:
            del self.links[rank], self.brokers[rank]
        return removed


class Membership:
    """On rank 0: which ranks are up, detached and lost."""

    def __init__(self, grace_ticks: int, evict: Callable[[int], None]) -> None:
        self.up: dict[int, BrokerInfo] = {}
        self.listeners: list[Callable[[MembershipChange], None]] = []
        self._grace_ticks = grace_ticks
        self._evict = evict
        self._ticks = 0
        #: The latest that each rank has said of itself, whether it is up or not.
        self._known: dict[int, BrokerInfo] = {}
        #: Each detached rank, with the tick after which it counts as lost.
        self._detached: dict[int, int] = {}
        #: Each lost rank, with the reason.
        self._lost: dict[int, str] = {}

    def snapshot(self) -> MembershipChange:
        down = {rank: self._known[rank] for rank in (*self._lost, *self._detached)}
        return MembershipChange(dict(self._lost), list(self._detached), dict(self.up), down)

    @property
    def has_detached(self) -> bool:
        return bool(self._detached)

    def joined(self, brokers: dict[int, BrokerInfo]) -> None:
        up, restarted = {}, {}
        for rank, info in brokers.items():
            same_process = self._known.get(rank, info).life == info.life
            if rank in self._lost and same_process:
                self._evict(rank)
                continue
            if rank not in self._lost and not same_process:
                restarted[rank] = "it was started again"
            self._forget_state(rank)
            self._known[rank] = self.up[rank] = up[rank] = info
        self._tell(up, [], restarted)

    def gone(self, lost: dict[int, str], detached: list[int]) -> None:
        lost = {r: why for r, why in lost.items() if r in self.up or r in self._detached}
        for rank, why in lost.items():
            self._forget_state(rank)
            self._lost[rank] = why
        detached = [rank for rank in detached if self.up.pop(rank, None)]
        self._detached |= dict.fromkeys(detached, self._ticks + self._grace_ticks)
        self._tell({}, detached, lost)

    def tick(self) -> None:
        self._ticks += 1
        overdue = [rank for rank, last in self._detached.items() if last < self._ticks]
        self.gone(dict.fromkeys(overdue, "it was not heard of after its parent was lost"), [])

    def _forget_state(self, rank: int) -> None:
        for ranks in (self.up, self._detached, self._lost):
            ranks.pop(rank, None)

    def _tell(self, up: dict[int, BrokerInfo], detached: list[int], lost: dict[int, str]) -> None:
        if up or detached or lost:
            for listener in list(self.listeners):
                listener(MembershipChange(lost, detached, up, {}))
