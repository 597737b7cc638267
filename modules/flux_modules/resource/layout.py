"""The hosts of an instance by rank, and how requests name them."""

from collections.abc import Iterable

from flux_common.errors import invalid
from flux_common.formats import bitset
from flux_common.formats.allocation import target_ranks
from flux_common.formats.hostlist import Hostlist
from flux_common.formats.idset import IDset

#: A host name, and which of the brokers on that host is meant, from 0. It outlasts the ranks.
HostCopy = tuple[str, int]


def mask(ranks: Iterable[int]) -> int:
    return bitset.from_idset(IDset(ranks))


def ranks_text(ranks: int) -> str:
    return f"{'rank' if ranks.bit_count() == 1 else 'ranks'} {bitset.to_idset(ranks)}"


class HostLayout:
    def __init__(self, hosts: dict[int, str], exclude: str) -> None:
        self.hosts = hosts
        self.everything = mask(hosts)
        excluded, self.excluded_but_absent = target_ranks(exclude, hosts)
        self.excluded = mask(excluded)
        self.host_copies: dict[int, HostCopy] = {}
        copies: dict[str, int] = {}
        for rank, host in sorted(hosts.items()):
            copies[host] = copies.get(host, -1) + 1
            self.host_copies[rank] = (host, copies[host])

    def resolve(self, targets: str) -> list[int]:
        """The ranks that an idset or a hostlist names, all of which must exist."""
        try:
            ranks, missing = target_ranks(targets, self.hosts)
        except ValueError as error:
            raise invalid(f"invalid targets: {error}") from None
        if missing and missing[0].isdecimal():
            raise invalid(f"idset is out of range: the instance has {ranks_text(self.everything)}")
        if missing:
            raise invalid(f"invalid targets: invalid hosts: {Hostlist(missing)}")
        if not ranks:
            raise invalid("invalid targets: there are none")
        return ranks
