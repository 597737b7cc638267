"""What a job was given, as shares of nodes and as R (RFC 20)."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from flux_common.formats import bitset
from flux_common.formats.eventlog import Encoded, r_text
from flux_common.formats.hostlist import Hostlist
from flux_common.formats.idset import IDset

_MAX_MENTIONS = 2 * bitset.MAX_BIT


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
    #: The members of R's ``execution`` that do not depend on time.
    execution: Encoded


def _bracketed(ids: str) -> str:
    return ids if ids.isdecimal() else f"[{ids}]"


def describe(shares: Shares) -> Description:
    if len(shares) == 1:
        return _describe_one(shares[0])
    # Few wide ones are remembered, since each keeps all its shares alive.
    return _describe_narrow(shares) if len(shares) <= 64 else _describe_wide(shares)


@lru_cache(maxsize=1024)
def _content(cores: int, gpus: int) -> tuple[dict[str, str], str]:
    """What a rank has: as R's children, and in the short form."""
    children = {"core": bitset.to_idset(cores)} | ({"gpu": bitset.to_idset(gpus)} if gpus else {})
    short = ",".join(f"{kind}{_bracketed(ids)}" for kind, ids in children.items())
    return children, short


@lru_cache(maxsize=1024)
def _describe_one(share: Share) -> Description:
    """The same as ``_describe`` gives, several times faster: most jobs are on one node."""
    rank, (children, short) = share.rank, _content(share.cores, share.gpus)
    lite = [{"rank": str(rank), "children": children}]
    execution: dict[str, Any] = {"R_lite": lite, "nodelist": [share.host]}
    if share.slots:
        execution["nslots"] = share.slots
    if share.properties:
        execution["properties"] = dict.fromkeys(share.properties, str(rank))
    cores = share.cores.bit_count()
    listed = {"nnodes": 1, "ncores": cores, "ranks": str(rank), "nodelist": share.host}
    return Description(listed, f"rank{rank}/{short}", Encoded(execution))


def _describe(shares: Shares) -> Description:
    ranks_by_content: dict[tuple[int, int], list[int]] = {}
    for share in shares:
        ranks_by_content.setdefault((share.cores, share.gpus), []).append(share.rank)
    lite, summary = [], []
    for (cores, gpus), ranks in ranks_by_content.items():
        rank = str(IDset(ranks))
        children, short = _content(cores, gpus)
        lite.append({"rank": rank, "children": children})
        summary.append(f"rank{_bracketed(rank)}/{short}")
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
    return Description(listed, " ".join(summary), Encoded(execution))


_describe_narrow = lru_cache(maxsize=256)(_describe)
_describe_wide = lru_cache(maxsize=4)(_describe)


def encode_r(shares: Shares, starttime: float = 0.0, expiration: float = 0.0) -> str:
    return r_text(describe(shares).execution, starttime, expiration)


def decode_r(text: str | bytes) -> Shares:
    """The shares of an R. How its slots lay on the nodes is not recorded in it."""
    try:
        return shares_of(json.loads(text))
    except RecursionError:
        raise ValueError("invalid R: it is nested too deeply") from None


def shares_of(r: Any) -> Shares:
    """Raises ``ValueError`` for what is not an R."""
    try:
        if r["version"] != 1:
            raise ValueError("its version must be 1")
        return _shares_of(r["execution"])
    except KeyError as error:
        raise ValueError(f"invalid R: it has no {error}") from None
    except (TypeError, AttributeError):
        raise ValueError("invalid R: a value in it has the wrong type") from None
    except ValueError as error:
        raise ValueError(f"invalid R: {error}") from None


def _shares_of(execution: dict[str, Any]) -> Shares:
    mentions = 0

    def ranks_in(ids: str) -> list[int]:
        nonlocal mentions
        ranks = [rank for first, last in bitset.ranges_of(ids) for rank in range(first, last + 1)]
        if (mentions := mentions + len(ranks)) > _MAX_MENTIONS:
            raise ValueError(f"its entries and properties name over {_MAX_MENTIONS} ranks in all")
        return ranks

    content: dict[int, tuple[int, int]] = {}
    for entry in execution["R_lite"]:
        cores, gpus = (bitset.from_idset(entry["children"].get(k, "")) for k in ("core", "gpu"))
        for rank in ranks_in(entry["rank"]):
            known = content.get(rank)
            content[rank] = (cores | known[0], gpus | known[1]) if known else (cores, gpus)
    properties: dict[int, list[str]] = {}
    for name, ranks in sorted(execution.get("properties", {}).items()):
        name.encode(errors="surrogateescape")  # No message could carry a name that fails this.
        for rank in ranks_in(ranks):
            properties.setdefault(rank, []).append(name)
    hosts = Hostlist(execution["nodelist"])
    if len(hosts) != len(content):
        raise ValueError(f"it has {len(content)} ranks, but {len(hosts)} hosts")
    return tuple(
        Share(rank, host, *content[rank], 0, tuple(properties.get(rank, ())))
        for rank, host in zip(sorted(content), hosts, strict=True)
    )


def is_idset(targets: str) -> bool:
    """Whether a text that may be an idset or a hostlist is meant as an idset."""
    return not targets.strip("[]0123456789,-")


def target_ranks(targets: str, hosts: Mapping[int, str]) -> tuple[list[int], list[str]]:
    """The ranks that an idset or a hostlist names, and what it names that is not there."""
    if is_idset(targets):
        named = bitset.members(bitset.from_idset(targets))
        return [r for r in named if r in hosts], [str(r) for r in named if r not in hosts]
    wanted = dict.fromkeys(Hostlist(targets))
    known = set(hosts.values())
    ranks = sorted(rank for rank, host in hosts.items() if host in wanted)
    return ranks, [host for host in wanted if host not in known]
