"""How a broker learns its rank and where its ancestors are, and begins to listen for children.

Any descendant may come to need a broker as its parent, so all of them must be able to reach it,
and all are admitted. Under a parallel launcher that takes three rounds, with a barrier after each:

1. Each broker puts an ``Introduction``. One with descendants gets theirs, and listens on a Unix
   socket if all share its node, and otherwise on TCP with CURVE.
2. Those that listen put their ``BrokerAddress``, and each broker gets those of its ancestors.
3. Rank 0 puts the ``Verdict``, since not every launcher ends the other copies when one fails.

A broker that has failed still goes through the rounds, with no key and no endpoint.
With a ``[bootstrap]`` table there is nothing to exchange, so brokers may start in any order.
"""

import base64
import errno
import json
import os
import resource
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from flux_broker.boot import certificate
from flux_broker.boot.host_table import HostTable
from flux_broker.boot.parallel_launchers import CalledOff, Exchange
from flux_broker.overlay.topology import BrokerAddress, Topology, TreePosition
from flux_broker.overlay.zmq_transport import ZmqTransport

_SPARE_DESCRIPTORS = 256
# How long a copy that has failed waits to tell the others, before it reports its error.
_DECLINE_SECONDS = 15.0


class Introduction(NamedTuple):
    host: str
    #: The public half of a new CURVE key.
    key: str
    #: The kernel and its host name. Brokers that share these can reach each other's loopback.
    node: str
    #: If they share the mount namespace too, they can reach each other's Unix sockets.
    mounts: str


class Verdict(NamedTuple):
    all_are_ready: bool
    #: What rank 0 has to tell the others, in JSON's types.
    news: Any = None


Record = TypeVar("Record", Introduction, BrokerAddress, Verdict)


def from_table(table: HostTable, attrs: dict[str, str], transport: ZmqTransport) -> TreePosition:
    assert table.certificate
    rank = table.rank_of(attrs["hostname"])
    topology = table.topology(attrs["tbon.topo"])
    transport.keys = keys = certificate.load(table.certificate)
    transport.ipv6 = table.ipv6
    if topology.children(rank):
        allow_descriptors(len(topology.children(rank)))
        attrs["tbon.endpoint"] = table.endpoint(rank, "connect")
        transport.bind(table.endpoint(rank, "bind"), [keys.public])
    ancestors = [
        BrokerAddress(above, table.endpoint(above, "connect"), keys.public)
        for above in topology.ancestors(rank)
    ]
    return TreePosition(rank, topology, ancestors, [] if rank else table.hosts)


def from_launcher(
    exchange: Exchange,
    attrs: dict[str, str],
    transport: ZmqTransport,
    prepare: Callable[[], Any],
    hear: Callable[[Any], None] = lambda _: None,
) -> TreePosition:
    """A broker that fails to ``prepare`` or listen raises that error, and the rest CalledOff.

    ``prepare`` may give the transport other keys. All brokers ``hear`` what it returns on rank 0.
    """
    rank = exchange.rank
    topology = Topology.parse(attrs["tbon.topo"], exchange.size)
    transport.keys = certificate.Keys.generate()
    problem: OSError | None = None
    news = None
    try:
        news = prepare()
    except OSError as error:
        problem = error
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    node, mounts = f"{os.uname().nodename} {boot}", os.readlink("/proc/self/ns/mnt")
    me = Introduction(attrs["hostname"], "" if problem else transport.keys.public, node, mounts)
    exchange.begin()
    _put(exchange, me)
    exchange.barrier()

    below = [_get(exchange, other, Introduction) for other in sorted(topology.descendants(rank))]
    if below:
        address = BrokerAddress(rank, "")
        try:
            if all(broker.key for broker in (me, *below)):
                allow_descriptors(len(topology.children(rank)))
                address = _listen(rank, me, below, attrs, transport)
        except OSError as error:
            problem = error
        attrs["tbon.endpoint"] = address.endpoint
        _put(exchange, address)
    exchange.barrier()

    ancestors = [_get(exchange, other, BrokerAddress) for other in topology.ancestors(rank)]
    if rank == 0:
        parents = (_get(exchange, parent, BrokerAddress) for parent in set(topology.parents))
        _put(exchange, Verdict(all(parent.endpoint for parent in parents), news))
    exchange.barrier()

    verdict = _get(exchange, 0, Verdict)
    exchange.finalize()
    if not verdict.all_are_ready:
        raise problem or CalledOff(1)
    hear(verdict.news)
    hosts = [] if rank else [broker.host for broker in (me, *below)]
    return TreePosition(rank, topology, ancestors, hosts)


def decline(exchange: Exchange) -> None:
    """Go through the rounds as a broker that has failed, which needs no knowledge of the tree."""

    def take_part() -> None:
        with suppress(OSError):
            exchange.begin()
            for record in (Introduction("", "", "", ""), BrokerAddress(0, ""), Verdict(False)):
                _put(exchange, record)
                exchange.barrier()
            exchange.finalize()

    thread = threading.Thread(target=take_part, name="call-off", daemon=True)
    thread.start()
    thread.join(_DECLINE_SECONDS)


def _listen(
    rank: int,
    me: Introduction,
    below: list[Introduction],
    attrs: dict[str, str],
    transport: ZmqTransport,
) -> BrokerAddress:
    one_node = all(broker.node == me.node for broker in below)
    same_files = one_node and all(broker.mounts == me.mounts for broker in below)
    if same_files and not int(attrs.get("tbon.prefertcp", "0")):
        return BrokerAddress(rank, transport.bind(f"ipc://{attrs['rundir']}/tbon-{rank}"))
    wildcard = any_tcp_port(attrs, for_other_hosts=not one_node)
    return BrokerAddress(rank, transport.bind(wildcard, [broker.key for broker in below]), me.key)


def any_tcp_port(attrs: dict[str, str], for_other_hosts: bool) -> str:
    """The endpoint to bind to, on the network that ``tbon.interface-hint`` chooses."""
    from flux_broker.boot import interfaces  # It imports psutil, which is slow.

    address = interfaces.choose(attrs.get("tbon.interface-hint", "default-route"))
    if address.is_loopback and for_other_hosts:
        problem = f"other hosts cannot reach {attrs['hostname']} at {address}"
        raise OSError(errno.EADDRNOTAVAIL, f"{problem}: see -Stbon.interface-hint")
    return f"tcp://{address}:*" if address.version == 4 else f"tcp://[{address}]:*"


def allow_descriptors(children: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (max(soft, min(children + _SPARE_DESCRIPTORS, hard)), hard)
    )


def _put(exchange: Exchange, record: Introduction | BrokerAddress | Verdict) -> None:
    # In base 64, because a space would end a PMI value.
    value = base64.b64encode(json.dumps(record).encode()).decode()
    exchange.put(f"flux.{type(record).__name__}", value)


def _get(exchange: Exchange, rank: int, kind: type[Record]) -> Record:
    return kind(*json.loads(base64.b64decode(exchange.get(rank, f"flux.{kind.__name__}"))))
