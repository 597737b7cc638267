"""An instance's brokers and their tree, as they now stand.

An instance of fixed size has all the ranks below its size. A served one, which ``flux serve``
started, has gaps in its ranks where nodes have left.
"""

import re
from collections.abc import Sequence
from typing import Any

from flux.core.handle import Flux
from flux_common.formats.hostlist import Hostlist
from flux_common.formats.idset import IDset
from flux_common.protocol.membership import LEFT_IN_ORDER, TreeState, decoded_change
from flux_common.protocol.messages import decoded


def is_served(handle: Flux) -> bool:
    return handle.attr_get("broker.boot-method") in ("serve", "join")


def broker_ranks(handle: Flux) -> Sequence[int]:
    """All the ranks of an instance of fixed size, or those of a served one that are up."""
    return list(hosts_by_rank(handle)) if is_served(handle) else range(int(handle.attr_get("size")))


def hosts_by_rank(handle: Flux) -> dict[int, str]:
    """The host of each of the ``broker_ranks``."""
    if not is_served(handle):
        return dict(enumerate(Hostlist(handle.attr_get("hostlist"))))
    tree = Tree(handle.rpc("overlay.tree", None, 0).get(), None)
    return {rank: host for rank, host in tree.hosts.items() if rank in tree.up}


class Tree:
    """Made from rank 0's answer to ``overlay.tree``, and the hostlist if the size is fixed."""

    def __init__(self, answer: Any, fixed_hosts: Hostlist | None) -> None:
        state = decoded(TreeState, answer)
        members = decoded_change(state.members)
        self.up = members.up
        self._is_fixed = fixed_hosts is not None
        if fixed_hosts is None:
            known = members.down | self.up
            self.hosts = {rank: known[rank].host for rank in sorted(known)}
            planned = {rank: info.parent for rank, info in members.down.items()}
        else:
            self.hosts = dict(enumerate(fixed_hosts))
            planned = dict(enumerate(state.parents))
        seeking = dict.fromkeys(members.detached, "it has lost its parent, and seeks another")
        self.why = members.lost | seeking
        #: A broker that is up counts where it is attached, and any other where it was meant to be.
        self.parents: dict[int, int] = {}
        self.children: dict[int, list[int]] = {rank: [] for rank in self.hosts}
        for rank in filter(None, self.hosts):
            parent = self.up[rank].parent if rank in self.up else planned[rank]
            self.parents[rank] = parent if parent in self.hosts else 0
            self.children[self.parents[rank]].append(rank)
        self._now = state.now
        self._changed = {rank: state.changed_at.get(rank, state.began) for rank in self.hosts}
        self.status = {rank: self._own_status(rank) for rank in self.hosts}
        for rank in self.hosts:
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
            ranks = list(self.hosts)
            return [ranks[place] for place in Hostlist(self.hosts.values()).index(target)]
        if beyond := IDset(target).subtract(self.hosts):
            present = f"the size is {len(self.hosts)}"
            if not self._is_fixed:
                present = f"the instance now has {IDset(self.hosts)}"
            raise ValueError(f"there is no rank {beyond}: {present}")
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
