"""How a broker learns its rank and where its ancestors are, and begins to listen for children.

Any descendant may come to need a broker as its parent, so all of them must be able to reach it,
and all are admitted. Under a launcher that takes three rounds:

1. Each broker puts its host and a new public key. One with descendants gets theirs, and listens
   on a Unix socket if all share its machine, and otherwise on TCP with CURVE.
2. Those put their endpoints, and each broker gets its ancestors'.
3. Rank 0 says whether all are ready. Not every launcher ends the other copies when one fails.

With a ``[bootstrap]`` table there is nothing to exchange, so brokers may start in any order.
"""

import base64
import errno
import json
import os
import resource
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from flux_broker.boot import certificate
from flux_broker.boot.host_table import HostTable
from flux_broker.boot.parallel_launchers import CalledOff, Exchange
from flux_broker.overlay.topology import BrokerAddress, Topology, TreePosition
from flux_broker.overlay.zmq_transport import ZmqTransport

_SPARE_DESCRIPTORS = 256


class _Peer(NamedTuple):
    host: str
    key: str
    #: Brokers with the same kernel and host name can reach each other's loopback.
    machine: str
    #: And if they have the same mounts, each other's Unix sockets.
    mounts: str


def from_table(table: HostTable, attrs: dict[str, str], transport: ZmqTransport) -> TreePosition:
    assert table.certificate
    rank = table.rank_of(attrs["hostname"])
    topology = table.topology(attrs["tbon.topo"])
    transport.keys = keys = certificate.load(table.certificate)
    transport.ipv6 = table.ipv6
    if topology.children(rank):
        _allow_descriptors(len(topology.children(rank)))
        attrs["tbon.endpoint"] = table.endpoint(rank, "connect")
        transport.bind(table.endpoint(rank, "bind"), [keys.public])
    ancestors = [
        BrokerAddress(above, table.hosts[above], table.endpoint(above, "connect"), keys.public)
        for above in topology.ancestors(rank)
    ]
    return TreePosition(rank, topology, ancestors, [] if rank else table.hosts)


def from_launcher(
    exchange: Exchange, attrs: dict[str, str], transport: ZmqTransport, prepare: Callable[[], None]
) -> TreePosition:
    """If ``prepare`` or listening fails for any broker, it raises that, and the rest CalledOff."""
    rank = exchange.rank
    topology = Topology.parse(attrs["tbon.topo"], exchange.size)
    transport.keys = certificate.Keys.generate()
    problem: OSError | None = None
    try:
        prepare()
    except OSError as error:
        problem = error
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    machine, mounts = f"{os.uname().nodename} {boot}", os.readlink("/proc/self/ns/mnt")
    me = _Peer(attrs["hostname"], "" if problem else transport.keys.public, machine, mounts)
    exchange.begin()
    exchange.put("flux.peer", _encode(*me))
    exchange.barrier()

    descendants = sorted(topology.descendants(rank))
    below = [_Peer(*_decode(exchange.get(other, "flux.peer"))) for other in descendants]
    if below:
        card = BrokerAddress(rank, me.host, "")
        try:
            if all(peer.key for peer in (me, *below)):
                _allow_descriptors(len(topology.children(rank)))
                card = _listen(rank, me, below, attrs, transport)
        except OSError as error:
            problem = error
        attrs["tbon.endpoint"] = card.endpoint
        exchange.put("flux.card", _encode(card.host, card.endpoint, card.key))
    exchange.barrier()

    def card_of(other: int) -> BrokerAddress:
        return BrokerAddress(other, *_decode(exchange.get(other, "flux.card")))

    ancestors = [card_of(other) for other in topology.ancestors(rank)]
    if rank == 0:
        all_listen = all(card_of(parent).endpoint for parent in set(topology.parents))
        exchange.put("flux.verdict", "go" if all_listen else "stop")
    exchange.barrier()

    verdict = exchange.get(0, "flux.verdict")
    exchange.finalize()
    if verdict != "go":
        raise problem or CalledOff(1)
    return TreePosition(
        rank, topology, ancestors, [] if rank else [peer.host for peer in (me, *below)]
    )


def decline(exchange: Exchange) -> None:
    """Go through the rounds as a broker with no key, which needs no knowledge of the tree."""
    exchange.begin()
    for key, value in (
        ("flux.peer", _encode(*_Peer("", "", "", ""))),
        ("flux.card", _encode("", "", "")),
        ("flux.verdict", "stop"),
    ):
        exchange.put(key, value)
        exchange.barrier()
    exchange.finalize()


def _listen(
    rank: int, me: _Peer, below: list[_Peer], attrs: dict[str, str], transport: ZmqTransport
) -> BrokerAddress:
    one_machine = all(peer.machine == me.machine for peer in below)
    one_view = one_machine and all(peer.mounts == me.mounts for peer in below)
    if one_view and not int(attrs.get("tbon.prefertcp", "0")):
        return BrokerAddress(rank, me.host, transport.bind(f"ipc://{attrs['rundir']}/tbon-{rank}"))
    from flux_broker.boot import interfaces  # It imports psutil, which is slow.

    address = interfaces.choose(attrs.get("tbon.interface-hint", "default-route"))
    if address.is_loopback and not one_machine:
        problem = f"other hosts cannot reach {me.host} at {address}"
        raise OSError(errno.EADDRNOTAVAIL, f"{problem}: see -Stbon.interface-hint")
    endpoint = transport.bind(interfaces.endpoint(address), [peer.key for peer in below])
    return BrokerAddress(rank, me.host, endpoint, me.key)


def _allow_descriptors(children: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (max(soft, min(children + _SPARE_DESCRIPTORS, hard)), hard)
    )


def _encode(*fields: str) -> str:
    # A space would end a PMI value.
    return base64.b64encode(json.dumps(fields).encode()).decode()


def _decode(value: str) -> list[str]:
    fields: list[str] = json.loads(base64.b64decode(value))
    return fields
