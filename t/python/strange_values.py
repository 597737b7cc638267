"""Strategies that damage a valid input, and what a clean refusal looks like."""

import copy
import itertools
import math
from contextlib import contextmanager
from functools import reduce
from operator import getitem

from hypothesis import strategies as st

from flux_common.errors import describe
from flux_common.protocol.wire import dumps

TEXTS = ["", "x", "\0", "\ud800", "\udcff", "a\nb", "é", "²", "٣", "0-9", "inf", "nan", "1e400"]
TEXTS += ["9" * 5000, "{{", "^", "/", "all", "map:0x1", "[[0,1,1,1]]"]
NUMBERS = [-1, 0, 1, 2, 2**24, 2**61, 2**63, 2**70, 10**400, 1.5, 1e308, math.inf, math.nan]
STRANGE = [None, True, False, *TEXTS, *NUMBERS, [], [[]], [1], ["\ud800"], [{}], {}, {"x": None}]

values = st.recursive(
    st.sampled_from(STRANGE),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(TEXTS), inner),
    max_leaves=4,
)


def paths_in(value, path=()):
    if isinstance(value, (dict, list)):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from paths_in(value[key], (*path, key))


def single_changes(valid):
    """Every field with every strange value, under every strange name, and gone."""
    for *parents, key in paths_in(valid):
        outer = reduce(getitem, parents, valid)
        original = copy.copy(outer)
        for value in STRANGE:
            outer[key] = value
            yield valid
        del outer[key]
        yield valid
        for name in TEXTS if isinstance(outer, dict) else ():
            outer[name] = original[key]
            yield valid
            del outer[name]
        outer.clear()
        (outer.update if isinstance(outer, dict) else outer.extend)(original)


@st.composite
def damaged(draw, valid):
    result = copy.deepcopy(valid)
    for _ in range(draw(st.integers(1, 3))):
        *parents, key = draw(st.sampled_from(list(paths_in(result))))
        reduce(getitem, parents, result)[key] = copy.deepcopy(draw(values))
    return result


def texts_of(*pieces):
    """Texts made of a format's own pieces, and some that are foreign to it."""
    return st.lists(st.sampled_from([*pieces, *pieces, *TEXTS]), max_size=8).map("".join)


def split(data, cuts):
    edges = sorted({0, len(data), *(cut % (len(data) + 1) for cut in cuts)})
    return [data[start:stop] for start, stop in itertools.pairwise(edges)]


@contextmanager
def may_refuse(kind, longest=4000):
    try:
        yield
    except kind as error:
        sentence = describe(error)
        assert 0 < len(sentence) < longest and "\n" not in sentence
        assert not isinstance(error, UnicodeError)
        dumps(sentence)
