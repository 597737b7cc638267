"""Why a job can never run, or does not run yet, in a user's words."""

import math
from typing import Any

from flux_common.formats import bitset
from flux_common.formats.hostlist import Hostlist
from flux_common.formats.jobspec.constraints import constraint_text
from flux_common.formats.jobspec.spec import Demand
from flux_common.formats.units import counted, size_text
from flux_modules.sched.free_counts import Rooms, total_units
from flux_modules.sched.groups import job_of
from flux_modules.sched.pool import Pool
from flux_modules.sched.reservation import reserve
from flux_modules.sched.scheduler import Policy

_MAX_HOSTLIST = 200


def why_never(policy: Policy, demand: Demand) -> str | None:
    ranks = policy.ranks_for(demand)
    if not policy.inventory_is_whole or policy.could_fit(demand, ranks & ~policy.gone):
        return None
    if policy.could_fit(demand, ranks):
        lost = _hosts(policy.pool, ranks & policy.gone)
        return f"unsatisfiable request: it cannot run without {lost}, which the instance has lost"
    scope = f"queue {demand.queue}" if demand.queue else "the instance"
    if demand.constraint:
        if not ranks:
            wanted = constraint_text(demand.constraint)[:_MAX_HOSTLIST]
            return f"unsatisfiable request: no node in {scope} matches '{wanted}'"
        scope = f"the part of {scope} that meets its constraint"
    need, have = _shortage(policy.pool.capacities, ranks, demand)
    return f"unsatisfiable request: it needs {need}, and {scope} has {have}"


def why_waiting(policy: Policy, jobid: int, now: float) -> dict[str, Any]:
    """For ``flux job why``: a ``cause``, and what else is known."""
    key, group = policy.pending[jobid]
    pool, demand = policy.pool, group.jobs[key]
    if group.stranded:
        drained, offline = group.ranks & pool.drained, group.ranks & ~pool.online & ~pool.drained
        return {
            "cause": "nodes",
            "drained": bitset.to_idset(drained),
            "drained_hosts": _hosts(pool, drained),
            "offline_hosts": _hosts(pool, offline),
            "offline": offline.bit_count(),
            "whole": policy.inventory_is_whole,
        }
    in_line = [
        other
        for other, its in policy.pending.values()
        if its.demand.queue == demand.queue and not its.stranded
    ]
    answer: dict[str, Any] = {
        "place": 1 + sum(other < key for other in in_line),
        "of": len(in_line),
    }
    if answer["place"] == 1:
        start = reserve(pool, demand, group.ranks, now).start
        answer["start"] = max(start, now) if start < math.inf else None
    firsts = sorted(policy.firsts_before(key), key=lambda first: first.demand.queue != demand.queue)
    firsts = [f for f in firsts if f.demand.queue == demand.queue or f.ranks & group.ranks]
    if firsts and pool.match(demand, group.ranks):
        own = firsts[0].demand.queue == demand.queue
        cause = "order" if own and not policy.queues[demand.queue].backfill else "reserved"
        if cause == "reserved":
            firsts = [first for first in firsts if first.ranks & group.ranks] or firsts
        return answer | {"cause": cause, "first": job_of(firsts[0].first()), "start": None}
    need, have = _shortage(pool.free, group.ranks & pool.up, demand, "free ")
    return answer | {"cause": "resources", "need": need, "have": have}


def _hosts(pool: Pool, ranks: int) -> str:
    text = Hostlist(pool.nodes[rank].whole.host for rank in bitset.members(ranks)).encode()
    return text if len(text) <= _MAX_HOSTLIST else counted(ranks.bit_count(), "node")


def _shortage(rooms: Rooms, ranks: int, demand: Demand, free: str = "") -> tuple[str, str]:
    """What a demand needs of the resource that is short, and how much of it there is."""
    present = {room: n for room, members in rooms.items() if (n := (members & ranks).bit_count())}
    if demand.nodes > sum(present.values()):
        return counted(demand.nodes, "node"), str(sum(present.values()))
    idle = sum(count for room, count in present.items() if room[3])
    if demand.exclusive and demand.nodes > idle:
        return counted(demand.nodes, "idle node"), str(idle)

    def amount(part: int, value: int) -> str:
        if part == 2:
            return f"{size_text(value)} of {free}memory"
        return counted(value, free + ("core", "GPU")[part])

    slot = (demand.cores, demand.gpus, demand.memory)
    together = [each * (demand.slots if demand.nodes else 1) for each in slot]
    for part, each in enumerate(slot):
        show = size_text if part == 2 else str
        most = max((room[part] for room in present), default=0)
        total = sum(max(room[part], 0) * count for room, count in present.items())
        wanted = each * demand.slots * (demand.nodes or 1)
        if together[part] > most > 0:
            return f"{amount(part, together[part])} on one node", f"at most {show(most)} on any"
        if wanted > total:
            return amount(part, wanted), show(total) if total else "none"
    shape = " and ".join(amount(part, each) for part, each in enumerate(together) if each)
    units = total_units(rooms, ranks, demand)
    if demand.nodes:
        return f"{counted(demand.nodes, 'node')} with {shape}", str(units)
    return f"{counted(demand.slots, 'slot')} of {shape}", f"room for {units}"
