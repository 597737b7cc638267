"""What ends an attempt at a job early, as job-exec tells it to the job manager."""

from enum import Enum
from typing import NamedTuple


class Cause(Enum):
    #: Something that the job did or asked for.
    OWN = 0
    #: The instance or a node was told to end.
    END = 1
    #: A node, or its launcher, went without warning.
    NODE_LOST = 2
    #: Rank 0 went without warning.
    LEADER_LOST = 3


class Setback(NamedTuple):
    #: The type and note of the exception that the job gets, unless it runs again.
    kind: str
    note: str
    cause: Cause = Cause.OWN
