"""How a broker learns its rank, and where its ancestors are.

Under PMI each broker puts its card, all meet in a barrier, and each gets its ancestors' cards.
"""

import base64
import errno
import json
import os
from collections.abc import Callable
from dataclasses import astuple

from flux._errors import invalid
from flux.util import parse_fsd
from flux_broker.pmi_client import PmiClient
from flux_broker.topology import Card, Place, Topology


def connect_to_launcher(attrs: dict[str, str]) -> PmiClient | None:
    """The PMI connection that the launcher offers, if it does."""
    if "PMI_FD" not in os.environ:
        return None
    try:
        descriptor, rank, size = (int(os.environ[f"PMI_{name}"]) for name in ("FD", "RANK", "SIZE"))
        os.fstat(descriptor)
    except (KeyError, ValueError, OSError):
        raise invalid("PMI_FD is set, but with PMI_RANK and PMI_SIZE it leads nowhere") from None
    if not 0 <= rank < size:
        raise invalid(f"PMI_RANK is {rank}, but PMI_SIZE is {size}")
    return PmiClient(descriptor, rank, size, parse_fsd(attrs["broker.quorum-timeout"]))


def alone(attrs: dict[str, str]) -> Place:
    attrs["broker.boot-method"] = "single"
    return Place(0, Topology.parse(attrs["tbon.topo"], 1), [], [attrs["hostname"]])


def over_pmi(pmi: PmiClient, attrs: dict[str, str], bind: Callable[[str], str]) -> Place:
    attrs["broker.boot-method"] = "simple"
    topology = Topology.parse(attrs["tbon.topo"], pmi.size)
    me = Card(pmi.rank, attrs["hostname"], "")
    if topology.children(pmi.rank):
        attrs["tbon.endpoint"] = bind(f"ipc://{attrs['rundir']}/tbon-{pmi.rank}")
        me = Card(me.rank, me.host, attrs["tbon.endpoint"])
    pmi.put(f"flux.card.{pmi.rank}", _encode(me))
    pmi.barrier()

    def card(rank: int) -> Card:
        return Card(*json.loads(base64.b64decode(pmi.get(f"flux.card.{rank}"))))

    ancestors = [card(rank) for rank in topology.ancestors(pmi.rank)]
    hosts = [] if pmi.rank else [card(rank).host for rank in range(pmi.size)]
    pmi.finalize()
    if strangers := {other.host for other in ancestors} - {me.host}:
        raise OSError(errno.ENOTSUP, f"{me.host} cannot join {strangers.pop()}: one host only")
    return Place(pmi.rank, topology, ancestors, hosts)


def _encode(card: Card) -> str:
    # A space would end the value.
    return base64.b64encode(json.dumps(astuple(card)).encode()).decode()
