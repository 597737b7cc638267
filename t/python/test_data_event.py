import json

from hypothesis import given
from hypothesis import strategies as st

from flux_common.formats.eventlog import data_event, data_of

PIECES = st.binary() | st.text('ab \n\r\t"\\\x7f\0é').map(str.encode)


@given(PIECES, st.sampled_from([1, 1000]))
def test_an_event_is_one_line_that_gives_its_bytes_back(piece, repeats):
    line = data_event(1.5, "stderr", 7, piece * repeats)
    event = json.loads(line)
    assert line.index(b"\n") == len(line) - 1
    assert (event["timestamp"], event["name"]) == (1.5, "data")
    assert (event["context"]["stream"], event["context"]["rank"]) == ("stderr", "7")
    assert data_of(event["context"]) == piece * repeats


def test_zeros_do_not_swell_sixfold():
    assert len(data_event(1.5, "stdout", 0, bytes(60_000))) < 81_000
    assert len(data_event(1.5, "stdout", 0, b"x" * 2000 + bytes(58_000))) < 81_000


def test_text_is_stored_as_text():
    for text in ('a\t"b" \\n\r\n', "é\n", "\x1b[1mbold\x1b[0m\n"):
        assert json.loads(data_event(1.5, "stdout", 0, text.encode()))["context"]["data"] == text
