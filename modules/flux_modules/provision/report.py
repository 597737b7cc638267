"""What ``flux provision list`` and ``flux job why`` say of a pool."""

from collections import Counter
from typing import Any

from flux_common.formats.units import counted, fsd
from flux_modules.provision.pool import Pool


def row(pool: Pool, now: float) -> dict[str, Any]:
    settings, allocations = pool.settings, pool.allocations.values()
    return {
        "name": settings.name,
        "system": settings.system_name,
        "state": _state(pool, now),
        "reason": "; ".join(_reasons(pool, now)),
        "nodes": settings.nodes,
        "time_limit": settings.time_limit,
        "max_nodes": settings.max_nodes,
        "max_queued": settings.max_queued,
        "idle_timeout": settings.idle_timeout,
        "budget": settings.budget,
        "spent": pool.record.spent + sum(pool.cost(each, now) for each in allocations),
        "setup": settings.setup,
        "arguments": settings.arguments,
        "queued": sum(each.state in ("submitting", "queued") for each in allocations),
        "running": sum(each.state in ("starting", "joined") for each in allocations),
        "joined_nodes": sum(len(each.ranks) for each in allocations),
        "allocations": [
            {"name": each.name, "id": each.id, "state": each.state, "since": each.since}
            | {"ranks": each.ranks, "note": each.note if each.state == "queued" else ""}
            for each in allocations
        ],
    }


def why(pools: list[Pool], now: float) -> str:
    if not pools:
        return "No pool asks for nodes. 'flux provision add' makes one."
    return "\n".join(_sentence(pool, now) for pool in pools)


def _sentence(pool: Pool, now: float) -> str:
    states = Counter(allocation.state for allocation in pool.allocations.values())
    has = ", ".join(f"{counted(count, 'allocation')} {state}" for state, count in states.items())
    text = f"Pool {pool.settings.name} is {_state(pool, now)}, with {has or 'no allocations'}"
    return ": ".join(filter(None, [text, "; ".join(_reasons(pool, now))])) + "."


def _state(pool: Pool, now: float) -> str:
    if pool.record.is_removed:
        return "removed"
    if pool.record.paused:
        return "paused"
    if now < pool.record.retry_at:
        return "retrying"
    return "spent" if pool.limit_reached() == "--budget" and not pool.allocations else "active"


def _reasons(pool: Pool, now: float) -> list[str]:
    record, system = pool.record, pool.settings.system_name
    reasons = []
    if record.is_removed:
        reasons.append(f"{system} has yet to confirm that its allocations have ended")
    elif record.paused:
        reasons.append(f"it was paused {record.paused}")
    elif now < record.retry_at:
        reasons.append(f"it may submit again in {fsd(round(record.retry_at - now))}")
    elif pool.shortfall > 0 and (option := pool.limit_reached()):
        reasons.append(f"{option} allows no more")
    if record.failure:
        reasons.append(record.failure)
    if pool.trouble:
        reasons.append(f"the last command failed: {pool.trouble}")
    if notes := {each.note for each in pool.allocations.values() if each.state == "queued"} - {""}:
        reasons.append(f"{system} gives as its reason {', '.join(sorted(notes))}")
    if jobs := sum(waiting.jobs for waiting in pool.need.unusable):
        example = f"{'which' if jobs == 1 else 'such as one that'} {pool.need.obstacle}"
        reasons.append(f"it asks for nothing for {counted(jobs, 'waiting job')}, {example}")
    return reasons
