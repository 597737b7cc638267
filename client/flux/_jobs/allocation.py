"""What a job was given, as shares of nodes and as R (RFC 20)."""

import json
from functools import lru_cache
from typing import Any, NamedTuple

from flux import _bits
from flux._jobs.eventlog import compact_json
from flux.hostlist import Hostlist
from flux.idset import IDset


class Share(NamedTuple):
    """A part of one node. Cores and GPUs are bit sets."""

    rank: int
    host: str
    cores: int
    gpus: int
    slots: int = 0
    properties: tuple[str, ...] = ()


#: In the order of their ranks.
Shares = tuple[Share, ...]


class Description(NamedTuple):
    #: What a listing shows of the shares (RFC 43).
    listed: dict[str, Any]
    summary: str
    #: The members of R's ``execution`` that do not depend on time, as JSON without braces.
    execution: str


def _bracketed(ids: str) -> str:
    return ids if ids.isdecimal() else f"[{ids}]"


@lru_cache(maxsize=256)
def describe(shares: Shares) -> Description:
    ranks_by_content: dict[tuple[int, int], list[int]] = {}
    for share in shares:
        ranks_by_content.setdefault((share.cores, share.gpus), []).append(share.rank)
    lite, summary = [], []
    for (cores, gpus), ranks in ranks_by_content.items():
        rank = str(IDset(ranks))
        children = {"core": _bits.to_idset(cores)} | ({"gpu": _bits.to_idset(gpus)} if gpus else {})
        lite.append({"rank": rank, "children": children})
        parts = ",".join(f"{kind}{_bracketed(ids)}" for kind, ids in children.items())
        summary.append(f"rank{_bracketed(rank)}/{parts}")
    nodelist = Hostlist(share.host for share in shares).encode()
    execution: dict[str, Any] = {"R_lite": lite, "nodelist": [nodelist] if shares else []}
    if slots := sum(share.slots for share in shares):
        execution["nslots"] = slots
    having: dict[str, list[int]] = {}
    for share in shares:
        for name in share.properties:
            having.setdefault(name, []).append(share.rank)
    if having:
        execution["properties"] = {name: str(IDset(ranks)) for name, ranks in having.items()}
    listed = {
        "nnodes": len(shares),
        "ncores": sum(share.cores.bit_count() for share in shares),
        "ranks": _bracketed(str(IDset(share.rank for share in shares))),
        "nodelist": nodelist,
    }
    return Description(listed, " ".join(summary), compact_json(execution)[1:-1])


def encode_r(shares: Shares, starttime: float = 0.0, expiration: float = 0.0) -> str:
    times = f'"starttime":{starttime:.6f},"expiration":{expiration:.6f}'
    return f'{{"version":1,"execution":{{{describe(shares).execution},{times}}}}}'


def decode_r(text: str | bytes) -> Shares:
    """The shares of an R. How its slots lay on the nodes is not recorded in it."""
    execution = json.loads(text)["execution"]
    content: dict[int, tuple[int, int]] = {}
    for entry in execution["R_lite"]:
        cores, gpus = (_bits.from_idset(entry["children"].get(k, "")) for k in ("core", "gpu"))
        content |= dict.fromkeys(IDset(entry["rank"]), (cores, gpus))
    hosts = Hostlist(execution["nodelist"])
    return tuple(
        Share(rank, host, *content[rank]) for rank, host in zip(sorted(content), hosts, strict=True)
    )
