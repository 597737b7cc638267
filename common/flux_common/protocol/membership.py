"""How brokers join and leave an instance, and how rank 0 tells others of it.

On the link between a child and its parent, each of these is the payload of a control message:

    child                          parent
    Hello           ------>                   when the link is new
                    <------        Welcome    followed by the events that the child has missed
                    <------        Refusal    instead, if the child speaks another version
    Joined, Gone    ------>                   as the child's own subtree changes
    EventsTaken     ------>                   now and then
                    <------        Shutdown   when the instance ends
    Goodbye         ------>

A rank is *up* while rank 0 has a path to it. When a broker above it is lost it is *detached*, and
has a while to say ``Hello`` to the next ancestor. Otherwise it is *lost*: if that same process
turns up again, it is told to exit with the request ``broker.evict``, as its jobs have been failed.

Rank 0 streams each ``MembershipChange`` on ``overlay.members``, beginning with one that holds the
whole state. It answers ``overlay.tree`` with a ``TreeState``.

In a served instance, the first broker of a ``flux join`` begins with an ``Application``, outside
any link, and rank 0 answers with an ``Admission`` or a ``Refusal``. Ranks are never used twice, so
a lost one is reported once and then forgotten. When a new leader takes over, each broker passes
another ``Welcome`` down to its children.
"""

from typing import Any, NamedTuple

from flux_common.protocol.messages import Codec, decoded

#: Raise this when brokers of the last release would misunderstand those of this one, modules
#: included. The first field of ``Hello`` and ``Application``, and all of ``Refusal``, never change.
VERSION = 1

#: The reason for the loss of a broker that has said ``Goodbye``.
LEFT_IN_ORDER = "it has shut down"


class BrokerInfo(NamedTuple):
    """What a broker says of itself, and of what its node offers to jobs."""

    host: str
    cores: int
    gpus: int
    memory: int
    #: A random number that tells this process from others that have had its rank.
    life: int = 0
    started: float = 0.0
    #: The rank that it is attached to.
    parent: int | None = None
    #: A bit for each level of the tree that this news has come through.
    path: int = 0
    #: The brokers of one ``flux join`` form a *group*. This is its first rank.
    group: int = 0
    group_size: int = 1
    #: The name that ``flux provision`` gave the group's allocation, if it asked for it.
    allocation: str = ""
    #: When it will begin to leave, by the clock of the broker that holds this record. Zero is
    #: never. On a link this is the number of seconds until then, since clocks differ.
    ends_at: float = 0.0
    #: The group leaves once it has had no job for so many seconds. Zero is never.
    idle_timeout: float = 0.0
    #: Whether it has begun to leave, which it may have told an earlier leader.
    leaving: bool = False


class Hello(NamedTuple):
    version: int
    #: The child and all that are below it, by rank.
    brokers: dict[int, BrokerInfo]
    #: The number of the last event that the child has, or None if it joins for the first time.
    last_event: int | None


class Joined(NamedTuple):
    brokers: dict[int, BrokerInfo]


class Gone(NamedTuple):
    #: The reason for each loss, as a sentence.
    lost: dict[int, str]
    detached: list[int]


class EventsTaken(NamedTuple):
    #: The child's whole subtree has the events up to this one.
    last_event: int


class Goodbye(NamedTuple):
    pass


class Welcome(NamedTuple):
    last_event: int
    #: The attributes that all brokers of the instance have in common.
    attrs: dict[str, str]
    #: Only in a served instance, whose nodes have no configuration of their own.
    config: dict[str, Any] | None


class Shutdown(NamedTuple):
    exit_code: int


class Refusal(NamedTuple):
    reason: str


class Application(NamedTuple):
    version: int
    #: How many ranks are wanted.
    size: int


class Admission(NamedTuple):
    first_rank: int
    size: int
    #: The ``life`` of each of these brokers, which shows that they were the ones admitted.
    life: int


FromChild = Hello | Joined | Gone | EventsTaken | Goodbye
FromParent = Welcome | Shutdown | Refusal
Answer = Admission | Refusal
FROM_CHILD: Codec[FromChild] = Codec(FromChild)
FROM_PARENT: Codec[FromParent] = Codec(FromParent)
ANSWERS: Codec[Answer] = Codec(Answer)


class Leaving(NamedTuple):
    """A broker sends this to ``job-exec.vacate``, which passes it on to ``resource.leaving``.

    The answer comes once its runs have ended, and is whether the whole instance is ending.
    """

    rank: int


class Leave(NamedTuple):
    """To ``broker.leave`` on a node that has joined. It leaves in order."""

    reason: str


class MoveTimeLimit(NamedTuple):
    """To ``broker.time-limit``, from the first broker of a group to the others."""

    seconds_left: float


class Grown(NamedTuple):
    """The event ``overlay.grown``, for when the leader has given out more ranks."""

    size: int


class MembershipChange(NamedTuple):
    """Apply the fields in their order. A rank is reported up again when its path has changed."""

    lost: dict[int, str]
    detached: list[int]
    up: dict[int, BrokerInfo]
    #: Only with the whole state: what the lost and the detached brokers had said of themselves.
    down: dict[int, BrokerInfo]


class TreeState(NamedTuple):
    members: MembershipChange
    #: The parent of each rank in the topology, whatever it is attached to now.
    parents: list[int]
    began: float
    #: When each rank last came or went.
    changed_at: dict[int, float]
    now: float


def refusal_of(version: object, release: str) -> Refusal | None:
    """What a broker of this ``release`` says to one that speaks this version, if it is another."""
    if version == VERSION:
        return None
    problem = f"it runs release {release}, whose protocol has version {VERSION}"
    return Refusal(f"{problem}, and this broker's has {version!r:.20}: use one release everywhere")


def decoded_brokers(brokers: dict[int, Any]) -> dict[int, BrokerInfo]:
    """Decoding a message leaves the classes inside it as lists. This makes them again."""
    return {rank: decoded(BrokerInfo, info) for rank, info in brokers.items()}


def decoded_change(payload: Any) -> MembershipChange:
    lost, detached, up, down = decoded(MembershipChange, payload)
    return MembershipChange(lost, detached, decoded_brokers(up), decoded_brokers(down))
