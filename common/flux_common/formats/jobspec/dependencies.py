"""What a job waits for before it joins the queue (RFC 26)."""

import math
from typing import NamedTuple

from flux_common.errors import invalid
from flux_common.formats import fluid
from flux_common.formats.fields import Fields

BEGIN_TIME = "begin-time"
SINGLETON = "singleton"
#: The schemes that name another job, and what the eventlog calls each.
_AFTER = {
    "after": "after-start",
    "afterstart": "after-start",
    "afterany": "after-finish",
    "afterok": "after-success",
    "afternotok": "after-failure",
    "afterexcept": "after-except",
}


class Dependency(NamedTuple):
    #: Its name in the eventlog and in listings.
    description: str
    scheme: str
    parent: int | None = None
    time: float = 0.0


def parse_dependencies(system: Fields) -> tuple[Dependency, ...]:
    parsed = (_parse(item, system) for item in system.get("dependencies", list, []))
    return tuple({dependency.description: dependency for dependency in parsed}.values())


def _parse(item: object, system: Fields) -> Dependency:
    fields = Fields(item, "attributes.system.dependencies[]")
    scheme = fields.choice("scheme", "", (*_AFTER, BEGIN_TIME, SINGLETON))
    if scheme == SINGLETON:
        if not system.within("job").text("name"):
            raise invalid("a singleton dependency needs a job name: add --job-name")
        return Dependency(SINGLETON, scheme)
    value = fields.get("value", str)
    try:
        if scheme != BEGIN_TIME:
            parent = fluid.parse(value)
            return Dependency(f"{_AFTER[scheme]}={fluid.f58(parent, False)}", scheme, parent)
        if 0 <= (time := float(value)) < math.inf:
            return Dependency(f"{BEGIN_TIME}={time:.3f}", scheme, time=time)
    except ValueError:
        pass
    wanted = "a time, in seconds since the epoch" if scheme == BEGIN_TIME else "a job id"
    raise invalid(f"the dependency {scheme} has the value {value[:64]!r}, which is not {wanted}")
