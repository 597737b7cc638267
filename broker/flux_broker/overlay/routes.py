"""Which link leads to each rank below a broker, as the links have reported it.

Reports about one rank may come by two paths, in either order: a broker that gave up on a slow
ancestor has joined a higher one by the time the slow one passes its hello on. So each report has
the node's ``path``, a bit for each level of the tree that it has come through. Brokers only ever
move up, which clears a bit and changes none above it, so the smaller number is the later path.
"""

from flux_broker.overlay.link import Link
from flux_broker.overlay.membership import Node


def _recency(node: Node) -> tuple[float, int]:
    return node["started"], -node["path"]


class Routes:
    def __init__(self, level: int) -> None:
        self.links: dict[int, Link] = {}
        self.nodes: dict[int, Node] = {}
        self._level_bit = 1 << level

    def add(self, link: Link, nodes: dict[int, Node]) -> dict[int, Node]:
        """Route these ranks by ``link``. Returns those for which that is not stale news."""
        news = {}
        for rank, node in nodes.items():
            node["path"] |= self._level_bit
            if self.links.get(rank, link) is link or _recency(node) >= _recency(self.nodes[rank]):
                self.links[rank] = link
                self.nodes[rank] = news[rank] = node
        return news

    def remove(self, link: Link, ranks: list[int]) -> list[int]:
        """Forget those of the ranks that ``link`` leads to. The others have moved elsewhere."""
        removed = [rank for rank in ranks if self.links.get(rank) is link]
        for rank in removed:
            del self.links[rank], self.nodes[rank]
        return removed
