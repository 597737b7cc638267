"""Which nodes are drained, since when and why.

A drain belongs to a host, not a rank, so it finds its node again in another allocation, and waits
through one that lacks that host. Brokers that share a host are told apart by their order on it.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from flux.hostlist import Hostlist

#: A host, and which of the ranks on it.
Place = tuple[str, int]


class Drain(NamedTuple):
    timestamp: float
    reason: str


def places_of(hosts: Mapping[int, str]) -> dict[int, Place]:
    seen: dict[str, int] = {}
    places = {}
    for rank in sorted(hosts):
        copy = seen[hosts[rank]] = seen.get(hosts[rank], -1) + 1
        places[rank] = (hosts[rank], copy)
    return places


def encode(drains: Mapping[Place, Drain]) -> list[dict[str, Any]]:
    hosts: dict[tuple[int, Drain], list[str]] = {}
    for (host, copy), drain in drains.items():
        hosts.setdefault((copy, drain), []).append(host)
    return [
        {"hosts": Hostlist(names).encode(), "copy": copy, **drain._asdict()}
        for (copy, drain), names in hosts.items()
    ]


def decode(stored: Iterable[Mapping[str, Any]]) -> dict[Place, Drain]:
    drains: dict[Place, Drain] = {}
    for entry in stored:
        places = ((host, entry["copy"]) for host in Hostlist(entry["hosts"]))
        drains |= dict.fromkeys(places, Drain(entry["timestamp"], entry["reason"]))
    return drains
