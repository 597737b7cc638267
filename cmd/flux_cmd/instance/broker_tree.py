"""The tree of brokers as it now stands, from rank 0's answer to ``overlay.tree``."""

import re
from typing import Any

from flux_common.formats.hostlist import Hostlist
from flux_common.formats.idset import IDset
from flux_common.protocol.membership import LEFT_IN_ORDER, TreeState, decoded_change
from flux_common.protocol.messages import decoded


class Tree:
    def __init__(self, answer: Any, hosts: list[str]) -> None:
        state = decoded(TreeState, answer)
        members = decoded_change(state.members)
        self.hosts = hosts
        self.up = members.up
        seeking = dict.fromkeys(members.detached, "it has lost its parent, and seeks another")
        self.why = members.lost | seeking
        #: A broker that is up counts where it is attached, and any other where it was meant to be.
        self.parents = state.parents
        for rank, info in self.up.items():
            self.parents[rank] = info.parent or 0
        self.children: list[list[int]] = [[] for _ in hosts]
        for rank in range(1, len(hosts)):
            self.children[self.parents[rank]].append(rank)
        self._now = state.now
        self._changed = [state.changed_at.get(rank, state.began) for rank in range(len(hosts))]
        self.status = [self._own_status(rank) for rank in range(len(hosts))]
        for rank in range(len(hosts)):
            self._update_ancestors(rank)

    def age(self, rank: int) -> float:
        """The seconds since a broker in that subtree last came or went."""
        return max(self._now - self._changed[rank], 0)

    def lineage(self, rank: int) -> list[int]:
        """From a rank up to rank 0."""
        found = [rank]
        while found[-1]:
            found.append(self.parents[found[-1]])
        return found

    @staticmethod
    def is_ranks(target: str) -> bool:
        return bool(re.fullmatch(r"[][0-9,-]*", target))

    def ranks(self, target: str) -> list[int]:
        """``target`` is an idset or a hostlist."""
        if not self.is_ranks(target):
            return Hostlist(self.hosts).index(target)
        if beyond := IDset(target).subtract(f"0-{len(self.hosts) - 1}"):
            raise ValueError(f"there is no rank {beyond}: the size is {len(self.hosts)}")
        return list(IDset(target))

    def one_rank(self, target: str) -> int:
        if len(ranks := self.ranks(target)) != 1:
            raise ValueError(f"{target!r} is not one rank or host")
        return ranks[0]

    def _own_status(self, rank: int) -> str:
        if rank in self.up:
            return "full"
        return "offline" if self.why.get(rank, LEFT_IN_ORDER) == LEFT_IN_ORDER else "lost"

    def _update_ancestors(self, rank: int) -> None:
        own = self._own_status(rank)
        for above in self.lineage(rank)[1:]:
            self._changed[above] = max(self._changed[above], self._changed[rank])
            if above in self.up and own != "full" and self.status[above] != "degraded":
                self.status[above] = "degraded" if own == "lost" else "partial"
