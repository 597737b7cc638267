"""The conversation between job-exec on rank 0 and its agent on a node, which has the launcher.

It carries the launcher's orders and reports once and in order, from end to end, even when the path
between the two brokers breaks. A *session* is one life of the node's launcher.

Rank 0 opens the stream ``job-exec.attach`` with ``Attach``, and its items are ``ReportBatch``. The
orders go as ``OrderBatch`` to ``job-exec.orders``. Each side numbers its batches, and keeps them
until the other acknowledges them. A batch with the number zero carries only the acknowledgement,
and the stream starts with one.

When the path to the node changes, or a crowded link has ended the stream, rank 0 attaches again,
and both sides repeat what they hold. Any other end of the stream means that the launcher and its
tasks are gone.
"""

from typing import NamedTuple


class Attach(NamedTuple):
    session: int
    #: Counts the attaches, to tell the latest from one that came late by an old path.
    attempt: int
    #: The last batch of reports that rank 0 has.
    received: int
    #: Whether orders may have been sent, which begins once the agent has answered. An agent that
    #: does not know the session then refuses it, since an earlier life may have obeyed them.
    again: bool


class OrderBatch(NamedTuple):
    session: int
    number: int
    acknowledged: int
    #: The last batch of reports that no later leader will need. See ``adoption``.
    stored: int
    #: A frame for the launcher.
    orders: bytes


class ReportBatch(NamedTuple):
    number: int
    acknowledged: int
    #: A frame from the launcher.
    reports: bytes


class Broadcast(NamedTuple):
    """The event ``job-exec.broadcast``, for orders that are too large to copy for each node."""

    sessions: list[int]
    orders: bytes


class AbandonSessions(NamedTuple):
    """The event ``job-exec.abandon``, which ends launchers that rank 0 will not wait for.

    Unlike an order, it reaches a node that comes back in touch after its channel has gone.
    """

    sessions: list[int]
