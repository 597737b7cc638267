"""A link delivers each message once and in order, whatever packets the transport loses."""

import errno
import math
from collections import deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flux_broker.overlay.link import Header, Link
from flux_common.protocol.wire import MAX_BACKLOG, REQUEST, RESPONSE, Message


class Turn:
    def later(self, stage, callback):
        pass


class End:
    def __init__(self):
        self.wire = deque()
        self.sent, self.received, self.overflows = 0, [], []
        self.link = Link(
            Turn(), 0, 1, 7, lambda _, packet: self.wire.append(packet), self.overflows.append
        )

    def send(self, payload=None):
        self.link.deliver(Message(REQUEST, str(self.sent), payload))
        self.link.flush()
        self.sent += 1

    def pass_one_to(self, other):
        packet = self.wire.popleft()
        other.received += [int(m.topic) for m in other.link.receive(Header.of(packet), packet)]


STEPS = st.tuples(st.sampled_from([0, 1]), st.sampled_from(["send", "pass", "lose", "pulse"]))


@given(st.lists(STEPS, max_size=120))
def test_lost_packets_are_made_good(steps):
    ends = End(), End()
    for side, step in steps:
        end = ends[side]
        if step == "send":
            end.send()
        elif step == "pulse":
            end.link.pulse()
        elif end.wire and step == "pass":
            end.pass_one_to(ends[1 - side])
        elif end.wire:
            end.wire.popleft()
    for end in ends:
        end.link.pulse()
    while any(end.wire for end in ends):
        for end, other in (ends, ends[::-1]):
            if end.wire:
                end.pass_one_to(other)
    for end, other in (ends, ends[::-1]):
        assert other.received == list(range(end.sent))


def test_a_peer_that_falls_too_far_behind_is_given_up():
    end, piece = End(), bytes(MAX_BACKLOG // 8)
    for _ in range(8):
        end.send(piece)
    assert end.link.congested and not end.overflows
    end.send(piece)
    assert end.overflows == [end.link]


def test_what_is_acknowledged_is_no_longer_held():
    end, other = End(), End()
    end.send(bytes(MAX_BACKLOG // 4))
    assert end.link.congested
    end.pass_one_to(other)
    other.link.flush()
    other.pass_one_to(end)
    end.link.flush()
    assert not end.link.congested


def test_a_crowded_link_refuses_large_answers_and_passes_small_ones():
    end = End()
    with pytest.raises(OSError, match="over 48 MiB is waiting to go from rank 0 to rank 1"):
        for _ in range(8):
            end.link.deliver(Message(RESPONSE, "", bytes(MAX_BACKLOG // 8), tag=1))
    end.link.flush()
    end.link.deliver(Message(RESPONSE, "", "small", tag=2))
    end.link.flush()
    end.link.flush(math.inf)
    assert b"small" in end.wire[-1] and not end.overflows


def test_an_answer_that_cannot_be_decoded_becomes_an_error_and_spares_its_neighbours():
    end, nested = End(), []
    for _ in range(450):
        nested = [nested]
    for tag, payload in enumerate(["before", nested, "after"], 1):
        end.link.deliver(Message(RESPONSE, "", payload, tag))
    end.link.flush()
    (packet,) = end.wire
    messages = End().link.receive(Header.of(packet), packet)
    assert [(m.tag, m.errnum) for m in messages] == [(1, 0), (2, errno.EPROTO), (3, 0)]
