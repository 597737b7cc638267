"""Frames survive any splitting, and damage is an error."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flux_common.protocol import wire

any_text = st.binary().map(lambda raw: raw.decode(errors="surrogateescape"))
payloads = st.recursive(
    st.none() | st.booleans() | st.integers() | st.binary() | any_text,
    lambda inner: st.lists(inner) | st.dictionaries(any_text, inner),
    max_leaves=10,
)


@given(st.lists(payloads, max_size=5), st.lists(st.integers(1, 20), min_size=1))
def test_messages_survive_any_splitting(sent, sizes):
    stream = b"".join(wire.Message(wire.REQUEST, "a.b", one).encode() for one in sent)
    reader, received, lengths = wire.FrameReader(), [], itertools.cycle(sizes)
    while stream:
        length = next(lengths)
        received += [wire.Message.decode(body).payload for body in reader.feed(stream[:length])]
        stream = stream[length:]
    assert received == sent
    assert not reader.mid_frame


@given(payloads, st.integers(1, 100))
def test_a_message_that_is_cut_short_is_an_error(payload, missing):
    (body,) = wire.FrameReader().feed(wire.Message(wire.EVENT, "a", payload).encode())
    with pytest.raises(OSError, match="damaged"):
        wire.Message.decode(body[:-missing])


def test_an_oversized_frame_is_refused_by_its_header():
    header = wire.frame_body(b"")[:1] + (wire.MAX_MESSAGE + 1).to_bytes(4, "big")
    with pytest.raises(OSError, match="limit of 32 MiB"):
        wire.FrameReader().feed(header)
    with pytest.raises(OSError, match="limit of 32 MiB"):
        wire.frame(bytes(wire.MAX_MESSAGE))
