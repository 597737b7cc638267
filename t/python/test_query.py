"""The constraint query syntax (RFC 35), and what --requires makes of it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flux.job._building.requirements import parse_query, parse_requirements

NAMES = ["a", "b", "nothing", "android", "or-else"]


def term(operator, operand):
    return {operator or "name": [operand]}


def named(*names):
    return [{"name": [name]} for name in names]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("x y state:up", {"and": [*named("x", "y"), {"state": ["up"]}]}),
        ("x|y||z or w", {"or": named("x", "y", "z", "w")}),
        ("x|y&z", {"or": [*named("x"), {"and": named("y", "z")}]}),
        ("(x|y) z", {"and": [{"or": named("x", "y")}, *named("z")]}),
        ("not x y", {"and": [{"not": named("x")}, *named("y")]}),
        ("-host:n[1-2]", {"not": [{"host": ["n[1-2]"]}]}),
        ("k:'x & (y)'", {"k": ["x & (y)"]}),
        ('"and"', {"name": ["and"]}),
        ("t:12:30", {"t": ["12:30"]}),
    ],
)
def test_examples(query, expected):
    assert parse_query(query, term) == expected


@pytest.mark.parametrize(
    "query", ["", "a|", "&a", "(a", "a)", "()", "-(a|b)", "k:", "'a", "not", "(" * 9999]
)
def test_malformed_queries_are_refused(query):
    with pytest.raises(ValueError):
        parse_query(query, term)


def spelled(children):
    """Pairs of a query and the Python expression that means the same."""

    def binary(spellings, python):
        return st.builds(
            lambda x, op, y: (f"{x[0]}{op}{y[0]}", f"{x[1]} {python} {y[1]}"),
            *(children, st.sampled_from(spellings), children),
        )

    return st.one_of(
        binary(["&", " && ", " and ", " "], "and"),
        binary(["|", " || ", " or "], "or"),
        children.map(lambda x: (f"({x[0]})", f"({x[1]})")),
        children.map(lambda x: (f"not {x[0]}", f"not {x[1]}")),
    )


leaves = st.sampled_from(NAMES).flatmap(
    lambda name: st.sampled_from(
        [(text.format(name), f"({name!r} in node)") for text in ("{}", "'{}'", "properties:{}")]
        + [(text.format(name), f"({name!r} not in node)") for text in ("-{}", "^{}")]
    )
)


def holds(constraint, node):
    ((operator, values),) = constraint.items()
    if operator == "properties":
        return all((name.lstrip("^") in node) != name.startswith("^") for name in values)
    results = [holds(value, node) for value in values]
    return {"and": all(results), "or": any(results), "not": not all(results)}[operator]


@given(st.recursive(leaves, spelled, max_leaves=10), st.sets(st.sampled_from(NAMES)))
def test_a_query_means_what_python_makes_of_the_same_logic(pair, node):
    query, python = pair
    assert holds(parse_requirements([query]), node) == eval(python, {"node": node})


@given(st.text("ab:-^,|&()'\" \n1[]") | st.text())
def test_any_text_gives_a_constraint_or_a_sentence(query):
    try:
        assert len(parse_requirements([query])) == 1
    except ValueError as error:
        assert str(error).startswith("--requires=")


def test_requirements_are_written_as_flux_core_writes_them():
    assert parse_requirements(["a b|-hosts:x[1-2]", "rank:0"]) == {
        "and": [
            {"or": [{"properties": ["a", "b"]}, {"not": [{"hostlist": ["x[1-2]"]}]}]},
            {"ranks": ["0"]},
        ]
    }


@pytest.mark.parametrize("query", ["rank:x", "host:n[1", "colour:red", "a,,b", "a^b"])
def test_bad_requirements_are_refused(query):
    with pytest.raises(ValueError, match="--requires"):
        parse_requirements([query])
