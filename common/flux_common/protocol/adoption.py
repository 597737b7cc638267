"""What a served instance adds to ``channel``, so that running jobs can outlive their leader.

The agent reads the orders and reports that it passes on. It remembers the reports that make up
each launch's state, and keeps each batch until rank 0 has stored it. A channel begins with
``TakeOver``, sent to ``job-exec.take-over``, whose ``Handover`` repeats that state. Then come the
batches that were kept, of which rank 0 skips the output that an earlier leader had stored.

So a new leader adopts a run by starting it again. An agent that has had the ``Start`` of a launch
ignores a second one, and an agent that never had it starts the tasks now.
"""

from typing import Any, NamedTuple

from flux_common.protocol.launcher import Order, Report
from flux_common.protocol.messages import Codec


class TakeOver(NamedTuple):
    session: int
    #: As in ``Attach``.
    attempt: int
    #: The launches that rank 0 knows of on this node. The agent kills and forgets any other.
    serials: list[int]
    #: Those of them that an earlier leader may have ordered.
    adopted: list[int]


class Handover(NamedTuple):
    #: The batch before the first that the agent still has.
    forgotten: int
    #: Each is a packed ``AgentReport``.
    reports: list[Any]


# Orders that the agent obeys itself


class Forget(NamedTuple):
    """The end of the run is stored, so no leader will ask about this launch again."""

    serial: int


class SetTimeLimit(NamedTuple):
    """The agent keeps it, so that it holds while there is no leader."""

    serial: int
    #: By rank 0's clock, and only to know a limit that is sent again. Zero is no limit.
    expiration: float
    seconds_left: float
    #: A signal, and how many seconds before the limit to send it.
    warning: tuple[int, float] | None


class RelayedWrite(NamedTuple):
    """A ``Write`` that may come twice. It is answered by ``WriteTaken`` either way."""

    serial: int
    #: Rises with each ``Relay`` of the source rank.
    position: int
    source_rank: int
    stream: str
    data: bytes


# Reports of the agent's own


class WriteTaken(NamedTuple):
    serial: int
    position: int
    source_rank: int


class LimitReached(NamedTuple):
    """The time limit has passed before ``Finished``. The launch may only be waiting for rank 0."""

    serial: int
    expiration: float


class TimedOut(NamedTuple):
    """Tasks were still running at the time limit, and the agent is ending them."""

    serial: int


class LauncherLost(NamedTuple):
    """Takes the place of ``Finished``."""

    serial: int


class LeftBarrier(NamedTuple):
    """Only in a ``Handover``. The last leader may have let some nodes go, and not others."""

    serial: int
    #: How many PMI barriers the launch has passed, and the values of the last.
    passed: int
    values: dict[str, str] | None


AgentOrder = Order | Forget | SetTimeLimit | RelayedWrite
AgentReport = Report | WriteTaken | LimitReached | TimedOut | LauncherLost | LeftBarrier
AGENT_ORDERS: Codec[AgentOrder] = Codec(AgentOrder)
AGENT_REPORTS: Codec[AgentReport] = Codec(AgentReport)
