"""The ``queues`` and ``policy`` tables of the configuration (RFC 33)."""

import math
from collections.abc import Mapping
from enum import Enum
from typing import Any, NamedTuple

from flux_common.errors import invalid
from flux_common.formats.fields import Fields
from flux_common.formats.jobspec.constraints import check_property

SIZES = ("nnodes", "ncores", "ngpus")
#: The name of the one queue of an instance that configures none.
ANONYMOUS = ""


class QueuePolicy(Enum):
    """The values of ``queue-policy``. The scheduler acts on them in ``allows_backfill``."""

    EASY = "easy"
    FCFS = "fcfs"


class QueueConfig(NamedTuple):
    """A duration of zero, or a greatest size of infinity, means no limit."""

    requires: tuple[str, ...] = ()
    default_duration: float = 0.0
    max_duration: float = 0.0
    #: In the order of ``SIZES``.
    min_size: tuple[float, ...] = (0, 0, 0)
    max_size: tuple[float, ...] = (math.inf, math.inf, math.inf)
    policy: QueuePolicy = QueuePolicy.EASY
    default_requeue: bool = False


class Queues(NamedTuple):
    by_name: dict[str, QueueConfig]
    default: str


def parse_queues(config: Mapping[str, Any]) -> Queues:
    top = Fields(dict(config), "")
    policy, tables = top.within("policy"), top.within("queues")
    general = _with_policy(QueueConfig(), policy)
    by_name = {}
    for name in tables.table:
        if not name or "," in name or name.split() != [name]:
            raise invalid(f"{name!r} cannot name a queue: use a word without commas")
        table = tables.within(name)
        table.only("requires", "policy")
        if "queue" in (defaults := _defaults(table.within("policy"))).table:
            raise defaults.bad("queue", "belongs in the general policy")
        requires = tuple(map(check_property, table.get("requires", list, [])))
        by_name[name] = _with_policy(general._replace(requires=requires), table.within("policy"))
    default = _defaults(policy).text("queue")
    if default and default not in by_name:
        raise _defaults(policy).bad("queue", f"is {default!r}, which is not in [queues]")
    return Queues(by_name or {ANONYMOUS: general}, default)


def _defaults(policy: Fields) -> Fields:
    policy.within("jobspec").only("defaults")
    policy.within("jobspec").within("defaults").only("system")
    defaults = policy.within("jobspec").within("defaults").within("system")
    defaults.only("duration", "queue", "requeue")
    return defaults


def _with_policy(base: QueueConfig, policy: Fields) -> QueueConfig:
    policy.only("jobspec", "limits", "scheduler")
    limits, scheduler = policy.within("limits"), policy.within("scheduler")
    limits.only("duration", "job-size")
    scheduler.only("queue-policy")
    size = limits.within("job-size")
    size.only("min", "max")
    name = scheduler.choice("queue-policy", base.policy.value, tuple(p.value for p in QueuePolicy))
    return QueueConfig(
        base.requires,
        _defaults(policy).seconds("duration", base.default_duration),
        limits.seconds("duration", base.max_duration),
        _sizes(size.within("min"), base.min_size, 0),
        _sizes(size.within("max"), base.max_size, math.inf),
        QueuePolicy(name),
        _defaults(policy).get("requeue", bool, base.default_requeue),
    )


def _sizes(table: Fields, inherited: tuple[float, ...], unlimited: float) -> tuple[float, ...]:
    table.only(*SIZES)
    sizes = dict(zip(SIZES, inherited, strict=True))
    for name in table.table:
        if (value := table.get(name, int)) < -1:
            raise table.bad(name, "must be a count, or -1 for no limit")
        sizes[name] = unlimited if value == -1 else value
    return tuple(sizes.values())
