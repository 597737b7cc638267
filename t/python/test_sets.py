"""IDset behaves as a set, and Hostlist as a list, and both survive their text."""

import operator
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flux import hostlist, idset
from flux.hostlist import Hostlist
from flux.idset import IDSET_FLAG_BRACKETS, IDSET_FLAG_RANGE, IDSET_INVALID_ID, IDset

ids = st.integers(0, 40) | st.integers(IDSET_INVALID_ID - 3, IDSET_INVALID_ID - 1)
sets = st.sets(ids)
hosts = st.lists(
    st.from_regex(r"(a|b-|n0x)?(0{0,2}(8|9|10|11|99|100))?(\.e)?", fullmatch=True).filter(bool)
)


@given(sets, st.sampled_from([0, IDSET_FLAG_RANGE, IDSET_FLAG_BRACKETS | IDSET_FLAG_RANGE]))
def test_an_idset_survives_its_text(members, flags):
    decoded = IDset(IDset(members).encode(flags))
    assert (decoded.expand(), len(decoded)) == (sorted(members), len(members))
    assert pickle.loads(pickle.dumps(decoded)) == decoded


@given(sets, sets, st.sampled_from([operator.or_, operator.and_, operator.sub]))
def test_idsets_combine_as_sets_do(left, right, combine):
    first, second = IDset(left), IDset(right)
    assert combine(first, second) == IDset(combine(left, right))
    assert (set(first), set(second)) == (left, right)


@given(sets, ids)
def test_membership_and_stepping(members, one):
    subject = IDset(members)
    assert (one in subject) == (one in members)
    assert subject.next(one) == min((m for m in members if m > one), default=IDSET_INVALID_ID)
    assert subject.first() == min(members, default=IDSET_INVALID_ID)
    assert set(subject.copy().set(one)) == members | {one}
    assert set(subject.copy().clear(one)) == members - {one}
    assert set(subject) == members


@pytest.mark.parametrize("text", ["1-", "-1", "3-1", "1,,2", "a", "01", "1 2", "[1", "٣"])
def test_a_malformed_idset_is_refused(text):
    with pytest.raises(ValueError, match="not an idset"):
        IDset(text)


def test_a_vast_idset_costs_nothing_and_is_not_expanded():
    vast = IDset("0-4000000000") - "7"
    assert (str(vast), len(vast), next(iter(vast))) == ("0-6,8-4000000000", 4_000_000_000, 0)
    for expand in (vast.expand, lambda: vast.encode(0)):
        with pytest.raises(ValueError, match=str(idset.MAX_EXPANDED)):
            expand()
    with pytest.raises(ValueError, match="go from 0"):
        IDset([IDSET_INVALID_ID])


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("", ""),
        ("n[0-2],login", "n0 n1 n2 login"),
        ("n[08-10]", "n08 n09 n10"),
        ("n[9-10]-eth", "n9-eth n10-eth"),
        ("n[3,1,1]", "n3 n1 n1"),
        ("[1-2]", "1 2"),
    ],
)
def test_hostlists_expand(text, names):
    assert Hostlist(text).expand() == names.split()


@given(hosts)
def test_a_hostlist_survives_its_text(names):
    assert list(Hostlist(Hostlist(names).encode())) == names
    assert sorted(Hostlist(names).uniq()) == sorted(set(names))


@given(hosts, hosts)
def test_deleting_and_finding_hosts(names, others):
    subject, expected = Hostlist(names), list(names)
    assert subject.index(others, True) == [names.index(one) for one in others if one in names]
    for one in others:
        if one in expected:
            expected.remove(one)
    assert (subject.delete(others), list(subject)) == (len(names) - len(expected), expected)


@given(st.text("n01-,[] ", max_size=12))
def test_any_text_is_a_hostlist_or_a_value_error(text):
    try:
        parsed = Hostlist(text)
    except ValueError:
        return
    assert list(Hostlist(str(parsed))) == list(parsed)


def test_a_vast_hostlist_is_refused_and_changes_nothing():
    subject = Hostlist("a")
    for vast in ("n[0-99999999999999]", ["b", f"n[1-{hostlist.MAX_HOSTS + 1}]"], "n" * 300):
        with pytest.raises(ValueError, match="at most"):
            subject.append(vast)
    assert list(subject) == ["a"]
