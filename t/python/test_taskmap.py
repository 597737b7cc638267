import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flux_common.formats import taskmap


@given(st.lists(st.integers(1, 6), min_size=1, max_size=6), st.integers(0, 4))
def test_every_form_of_a_map_places_the_tasks_as_they_were_dealt(counts, stride):
    ranks = taskmap.assign(counts, stride)
    assert [len(on_node) for on_node in ranks] == counts
    blocks = taskmap.blocks(ranks)
    raw = ";".join(",".join(map(str, on_node)) for on_node in ranks)
    wrapped = json.dumps({"version": 1, "map": blocks})
    for text in (json.dumps(blocks), wrapped, taskmap.pmi_mapping(blocks), raw):
        assert taskmap.from_blocks(taskmap.parse(text), len(counts), sum(counts)) == ranks


@pytest.mark.parametrize(
    "text", ["", "[[0,1,1]]", "[[0,0,1,1]]", "[[-1,1,1,1]]", "{}", "0;0", "0;2", "x", "[[" * 9999]
)
def test_what_is_no_map_is_refused(text):
    with pytest.raises(ValueError):
        taskmap.parse(text)


def test_a_huge_map_is_refused_without_being_expanded():
    with pytest.raises(ValueError, match="the job has 2 on 2"):
        taskmap.from_blocks([[0, 2, 10**12, 10**12]], 2, 2)


def test_brokers_that_share_a_host_take_its_tasks_in_turn():
    assert taskmap.from_hostfile("b\na", ["a", "a", "b"], 6) == [[1, 5], [3], [0, 2, 4]]


@pytest.mark.parametrize(
    ("text", "problem"), [("a c", "host c"), ("a", "node 1"), ("", "names no host")]
)
def test_a_hostfile_must_name_just_the_hosts_of_the_job(text, problem):
    with pytest.raises(ValueError, match=problem):
        taskmap.from_hostfile(text, ["a", "b"], 4)
