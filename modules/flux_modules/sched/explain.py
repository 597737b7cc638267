"""Why a job can never run, or does not run yet, in a user's words."""

import math
from typing import Any

from flux_common.formats import bitset
from flux_common.formats.hostlist import Hostlist
from flux_common.formats.jobspec.constraints import constraint_text
from flux_common.formats.jobspec.spec import Demand
from flux_common.formats.units import counted, size_text
from flux_modules.sched.free_counts import NodeSets, total_units
from flux_modules.sched.groups import job_of
from flux_modules.sched.pool import Pool
from flux_modules.sched.reservation import reserve
from flux_modules.sched.scheduler import Scheduler

# A longer list of hosts, or a longer constraint, is not quoted whole.
_MAX_QUOTED = 200


def why_never(scheduler: Scheduler, demand: Demand) -> str | None:
    ranks = scheduler.ranks_for(demand)
    if not scheduler.inventory_is_whole or scheduler.could_fit(demand, ranks & ~scheduler.gone):
        return None
    if scheduler.could_fit(demand, ranks):
        lost = _hosts(scheduler.pool, ranks & scheduler.gone)
        return f"unsatisfiable request: it cannot run without {lost}, which the instance has lost"
    scope = f"queue {demand.queue}" if demand.queue else "the instance"
    if demand.constraint:
        if not ranks:
            wanted = constraint_text(demand.constraint)[:_MAX_QUOTED]
            return f"unsatisfiable request: no node in {scope} matches '{wanted}'"
        scope = f"the part of {scope} that meets its constraint"
    need, have = _shortage(scheduler.pool.capacities, ranks, demand)
    return f"unsatisfiable request: it needs {need}, and {scope} has {have}"


def why_waiting(scheduler: Scheduler, jobid: int, now: float) -> dict[str, Any]:
    """For ``flux job why``: a ``cause``, and what else is known."""
    key, group = scheduler.pending[jobid]
    pool, demand = scheduler.pool, group.jobs[key]
    if group.stranded:
        drained, offline = group.ranks & pool.drained, group.ranks & ~pool.online & ~pool.drained
        return {
            "cause": "nodes",
            "drained": bitset.to_idset(drained),
            "drained_hosts": _hosts(pool, drained),
            "offline_hosts": _hosts(pool, offline),
            "offline": offline.bit_count(),
            "whole": scheduler.inventory_is_whole,
        }
    in_line = [
        other
        for other, its in scheduler.pending.values()
        if its.demand.queue == demand.queue and not its.stranded
    ]
    answer: dict[str, Any] = {
        "place": 1 + sum(other < key for other in in_line),
        "of": len(in_line),
    }
    if answer["place"] == 1:
        start = reserve(pool, demand, group.ranks, now).start
        answer["start"] = max(start, now) if start < math.inf else None
    firsts = scheduler.groups_ahead(group, key)
    firsts.sort(key=lambda first: first.demand.queue != demand.queue)
    if firsts and pool.match(demand, group.ranks):
        own = firsts[0].demand.queue == demand.queue
        cause = "order" if own and not scheduler.allows_backfill(demand.queue) else "reserved"
        if cause == "reserved":
            firsts = [first for first in firsts if first.ranks & group.ranks] or firsts
        return answer | {"cause": cause, "first": job_of(firsts[0].first()), "start": None}
    need, have = _shortage(pool.free, group.ranks & pool.up, demand, "free ")
    return answer | {"cause": "resources", "need": need, "have": have}


def _hosts(pool: Pool, ranks: int) -> str:
    text = Hostlist(pool.nodes[rank].whole.host for rank in bitset.members(ranks)).encode()
    return text if len(text) <= _MAX_QUOTED else counted(ranks.bit_count(), "node")


def _shortage(nodes: NodeSets, ranks: int, demand: Demand, free: str = "") -> tuple[str, str]:
    """What a demand needs of the resource that is short, and how much of it there is."""
    present = {key: n for key, members in nodes.items() if (n := (members & ranks).bit_count())}
    if demand.nodes > sum(present.values()):
        return counted(demand.nodes, "node"), str(sum(present.values()))
    idle = sum(count for counts, count in present.items() if counts.idle)
    if demand.exclusive and demand.nodes > idle:
        return counted(demand.nodes, "idle node"), str(idle)

    def amount(part: str, value: int) -> str:
        if part == "memory":
            return f"{size_text(value)} of {free}memory"
        return counted(value, free + ("core" if part == "cores" else "GPU"))

    slot = {"cores": demand.cores, "gpus": demand.gpus, "memory": demand.memory}
    together = {part: each * (demand.slots if demand.nodes else 1) for part, each in slot.items()}
    for part, each in slot.items():
        show = size_text if part == "memory" else str
        most = max((getattr(counts, part) for counts in present), default=0)
        total = sum(max(getattr(counts, part), 0) * count for counts, count in present.items())
        wanted = each * demand.slots * (demand.nodes or 1)
        if together[part] > most > 0:
            return f"{amount(part, together[part])} on one node", f"at most {show(most)} on any"
        if wanted > total:
            return amount(part, wanted), show(total) if total else "none"
    shape = " and ".join(amount(part, each) for part, each in together.items() if each)
    units = total_units(nodes, ranks, demand)
    if demand.nodes:
        return f"{counted(demand.nodes, 'node')} with {shape}", str(units)
    return f"{counted(demand.slots, 'slot')} of {shape}", f"room for {units}"
