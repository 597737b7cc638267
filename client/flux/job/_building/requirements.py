"""Turns a query of ``--requires`` (RFC 35), such as ``a b|-host:x``, into a constraint (RFC 31).

From the loosest binding to the tightest: ``or``, then ``and`` or mere white space, then ``not``.
"""

import re
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from flux_common.errors import describe
from flux_common.formats.hostlist import Hostlist
from flux_common.formats.idset import IDset
from flux_common.formats.jobspec.constraints import MAX_CONSTRAINT_DEPTH, check_property

Constraint = dict[str, list[Any]]
#: Makes a term's constraint from its operator, which may be empty, and its operand.
Term = Callable[[str, str], Constraint]

_SPELLINGS = {"&": "and", "&&": "and", "|": "or", "||": "or", "and": "and", "or": "or"}
_TOKEN = re.compile(
    r"""\s*(?:
        (?P<symbol> &&? | \|\|? | [()] | (?:and|or|not) (?![^\s&|()]) )
      | (?P<minus> -)? (?:(?P<operator> \w[\w.-]*) :)?
        (?P<operand> (?: [^\s&|()'"] | '[^']*' | "[^"]*" )* )
    )""",
    re.VERBOSE,
)
_QUOTED = re.compile(r"""(['"])(.*?)\1""", re.DOTALL)


def parse_requirements(queries: list[str]) -> Constraint:
    """The constraint that holds where all the queries do."""
    parts = []
    for query in queries:
        try:
            parts.append(parse_query(query, _node_term))
        except (ValueError, OSError) as error:
            raise ValueError(f"--requires={query!r}: {describe(error)}") from None
    return _merged(_joined("and", parts))


def _node_term(operator: str, operand: str) -> Constraint:
    if operator in ("host", "hosts", "hostlist"):
        Hostlist(operand)
        return {"hostlist": [operand]}
    if operator in ("rank", "ranks"):
        IDset(operand)
        return {"ranks": [operand]}
    if operator not in ("", "properties"):
        raise ValueError(f"{operator}: is none of properties:, host: and rank:")
    for name in operand.split(","):
        check_property(name.removeprefix("^"))
    return {"properties": operand.split(",")}


def _merged(constraint: Constraint) -> Constraint:
    """Write ``a and b`` as one list of properties."""
    ((operator, values),) = constraint.items()
    if operator not in ("and", "or", "not"):
        return constraint
    parts = [_merged(part) for part in values]
    if operator == "and" and all("properties" in part for part in parts):
        return {"properties": [name for part in parts for name in part["properties"]]}
    return {operator: parts}


def parse_query(text: str, term: Term) -> Constraint:
    tokens = deque(_tokens(text.rstrip(), term))
    constraint = _any_of(tokens, 0)
    if tokens:
        raise ValueError("there is a ')' too many")
    return constraint


def _joined(operator: str, parts: list[Constraint]) -> Constraint:
    flat = [each for part in parts for each in part.get(operator, [part])]
    return flat[0] if len(flat) == 1 else {operator: flat}


def _tokens(text: str, term: Term) -> Iterator[str | Constraint]:
    position = 0
    while position < len(text):
        token = _TOKEN.match(text, position)
        assert token, "the pattern matches the empty string"
        position = token.end()
        if symbol := token["symbol"]:
            yield _SPELLINGS.get(symbol, symbol)
        elif text.startswith(("'", '"'), position):
            raise ValueError("a quotation is not closed")
        elif not token["operand"]:
            raise ValueError(f"'{token[0].strip()}' must be followed by a value")
        else:
            constraint = term(token["operator"] or "", _QUOTED.sub(r"\2", token["operand"]))
            yield {"not": [constraint]} if token["minus"] else constraint


def _any_of(tokens: deque[str | Constraint], depth: int) -> Constraint:
    parts = [_all_of(tokens, depth)]
    while tokens and tokens[0] == "or":
        tokens.popleft()
        parts.append(_all_of(tokens, depth))
    return _joined("or", parts)


def _all_of(tokens: deque[str | Constraint], depth: int) -> Constraint:
    parts = [_one(tokens, depth)]
    while tokens and tokens[0] not in ("or", ")"):
        if tokens[0] == "and":
            tokens.popleft()
        parts.append(_one(tokens, depth))
    return _joined("and", parts)


def _one(tokens: deque[str | Constraint], depth: int) -> Constraint:
    if depth > MAX_CONSTRAINT_DEPTH:
        raise ValueError(f"it is nested more than {MAX_CONSTRAINT_DEPTH} deep")
    if not tokens:
        raise ValueError("a term is missing at the end")
    token = tokens.popleft()
    if not isinstance(token, str):
        return token
    if token == "not":
        return {"not": [_one(tokens, depth + 1)]}
    if token != "(":
        raise ValueError(f"a term is missing before '{token}'")
    inner = _any_of(tokens, depth + 1)
    if not tokens:
        raise ValueError("a ')' is missing")
    tokens.popleft()
    return inner
