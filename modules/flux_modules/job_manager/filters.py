"""The constraints of job listings (RFC 43), as predicates on summaries."""

import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from flux import constants
from flux._errors import invalid
from flux.hostlist import Hostlist
from flux.idset import IDset

Summary = dict[str, Any]

_ALL_STATES = constants.FLUX_JOB_STATE_ACTIVE | constants.FLUX_JOB_STATE_INACTIVE
_TIMES = ("t_submit", "t_depend", "t_run", "t_cleanup", "t_inactive")
_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_MAX_DEPTH = 32


class Filter(NamedTuple):
    matches: Callable[[Summary], bool]
    #: The states that a match can be in, which spares reading the jobs in the others.
    states: int = _ALL_STATES


def parse(constraint: Any, depth: int = 0) -> Filter:
    if not isinstance(constraint, dict) or not all(
        isinstance(v, list) for v in constraint.values()
    ):
        raise invalid("a constraint must map operators to lists")
    if depth > _MAX_DEPTH:
        raise invalid(f"a constraint may be nested at most {_MAX_DEPTH} deep")
    try:
        return _all_of([_operator(name, values, depth) for name, values in constraint.items()])
    except (TypeError, ValueError, AttributeError) as error:
        raise invalid(f"bad constraint: {error}") from None


def _all_of(parts: list[Filter]) -> Filter:
    if len(parts) == 1:
        return parts[0]
    states = _ALL_STATES
    for part in parts:
        states &= part.states
    return Filter(lambda job: all(part.matches(job) for part in parts), states)


def _any_of(parts: list[Filter]) -> Filter:
    if not parts:
        return _all_of([])
    states = 0
    for part in parts:
        states |= part.states
    return Filter(lambda job: any(part.matches(job) for part in parts), states)


def _mask(kind: str, values: list[Any]) -> int:
    mask = 0
    for value in values:
        name = f"FLUX_JOB_{kind}_{str(value).upper()}"
        if not isinstance(value, int) and not hasattr(constants, name):
            raise ValueError(f"{value!r} is not a job {kind.lower()}")
        mask |= value if isinstance(value, int) else getattr(constants, name)
    return mask


def _operator(name: str, values: list[Any], depth: int) -> Filter:
    if name in ("and", "or", "not"):
        parts = [parse(value, depth + 1) for value in values]
        combined = _any_of(parts) if name == "or" else _all_of(parts)
        return Filter(lambda job: not combined.matches(job)) if name == "not" else combined
    if name == "userid" and constants.FLUX_USERID_UNKNOWN in values:
        return _all_of([])
    if name in ("userid", "name", "queue"):
        return Filter(lambda job: job.get(name) in values)
    if name == "states":
        states = _mask("STATE", values)
        return Filter(lambda job: bool(job["state"] & states), states)
    if name == "results":
        results = _mask("RESULT", values)
        return Filter(
            lambda job: bool(job.get("result", 0) & results), constants.FLUX_JOB_STATE_INACTIVE
        )
    if name == "hostlist":
        hosts = set(Hostlist(values))
        return Filter(lambda job: not hosts.isdisjoint(Hostlist(job.get("nodelist", ""))))
    if name == "ranks":
        ranks = IDset().union(*map(str, values))
        return Filter(lambda job: bool(ranks.intersect(job.get("ranks", ""))))
    if name in _TIMES and len(values) == 1 and (match := re.fullmatch("([<>]=?)(.+)", values[0])):
        compare, limit = _COMPARISONS[match[1]], float(match[2])
        return Filter(lambda job: name in job and compare(job[name], limit))
    raise ValueError(f"{name} cannot take {values}" if name in _TIMES else f"no operator {name}")
