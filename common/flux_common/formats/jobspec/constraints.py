"""Which nodes a job may use (RFC 31), in a form that can be hashed and compared."""

from collections.abc import Callable, Iterator
from functools import lru_cache, reduce
from operator import and_, or_
from typing import Any

from flux_common.errors import invalid
from flux_common.formats import bitset
from flux_common.formats.fields import refusal
from flux_common.formats.hostlist import MAX_HOSTS, Hostlist

#: An operator, then its values: texts, or constraints for and, or and not. Empty matches all.
Constraint = tuple[Any, ...]

MAX_CONSTRAINT_DEPTH = 32
_NOT_IN_PROPERTY = "!&'\"^`|()"
_PREFIXES = {"properties": "", "hostlist": "host:", "ranks": "rank:"}


def check_property(name: Any) -> str:
    if not isinstance(name, str) or not name or any(c in name for c in _NOT_IN_PROPERTY):
        raise refusal(f"{name!r} is not a property: that is a name without {_NOT_IN_PROPERTY}")
    try:
        name.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise refusal(f"{name!r} is not a property: it is not valid text") from None
    return name


def parse_constraint(table: Any) -> Constraint:
    constraint, hosts = _all_terms(table, 0), 0
    for operator, value in _operands(constraint):
        hosts += _check_operand(operator, value)
        if hosts > MAX_HOSTS:
            raise invalid(f"a constraint may name at most {MAX_HOSTS} hosts in all")
    return constraint


def _all_terms(table: Any, depth: int) -> Constraint:
    if not isinstance(table, dict):
        raise invalid("a constraint must be a mapping from an operator to a list")
    if depth > MAX_CONSTRAINT_DEPTH:
        raise invalid(f"constraints may be nested at most {MAX_CONSTRAINT_DEPTH} deep")
    terms = [_term(operator, values, depth) for operator, values in table.items()]
    return ("and", *terms) if len(terms) > 1 else terms[0] if terms else ()


def _term(operator: str, values: Any, depth: int) -> Constraint:
    if operator not in (*_PREFIXES, "and", "or", "not"):
        raise refusal(f"unknown constraint operator: {operator}")
    if not isinstance(values, list):
        raise invalid(f"the constraint operator {operator} takes a list")
    if operator not in _PREFIXES:
        return (operator, *(_all_terms(value, depth + 1) for value in values))
    if not all(isinstance(value, str) for value in values):
        raise invalid(f"the constraint operator {operator} takes strings")
    return (operator, *values)


def _operands(constraint: Constraint) -> Iterator[tuple[str, str]]:
    for value in constraint[1:]:
        yield from [(constraint[0], value)] if isinstance(value, str) else _operands(value)


@lru_cache(maxsize=8)  # A long list of hosts is slow to expand.
def _check_operand(operator: str, value: str) -> int:
    """Returns how many hosts it names."""
    try:
        if operator == "hostlist":
            return len(Hostlist(value))
        if operator == "ranks":
            bitset.ranges_of(value)
        else:
            check_property(value.removeprefix("^"))
    except ValueError as error:
        raise refusal(f"constraint: {error}") from None
    return 0


def matching_ranks(
    constraint: Constraint,
    everything: int,
    with_property: Callable[[str], int],
    of_host: Callable[[str], int],
    of_idset: Callable[[str], int] | None = None,
) -> int:
    """The bit set of the ranks that meet a constraint.

    Where a node's bit is not its rank, ``of_idset`` gives the bits of the ranks in an idset.
    """

    def having(name: str) -> int:
        return ~with_property(name[1:]) if name.startswith("^") else with_property(name)

    def evaluate(term: Constraint) -> int:
        match term:
            case ("properties", *names):
                return reduce(and_, map(having, names), -1)
            case ("hostlist", *texts):
                return reduce(or_, map(of_host, Hostlist(texts)), 0)
            case ("ranks", *texts) if of_idset:
                return reduce(or_, map(of_idset, texts), 0)
            case ("ranks", *texts):
                size = everything.bit_length()
                return reduce(or_, (bitset.from_idset(text, size) for text in texts), 0)
            case ("or", *terms) if terms:
                return reduce(or_, map(evaluate, terms))
            case ("not", *terms):
                return ~reduce(and_, map(evaluate, terms), -1)
        return reduce(and_, map(evaluate, term[1:]), -1)

    return evaluate(constraint) & everything


def constraint_text(constraint: Constraint) -> str:
    """As it would be typed after ``--requires`` (RFC 35)."""
    operator, *values = constraint or ("and",)
    if operator in _PREFIXES:
        return _PREFIXES[operator] + ",".join(values)
    parts = [
        f"({constraint_text(term)})"
        if term[:1] in (("and",), ("or",)) and len(term) > 2
        else constraint_text(term)
        for term in values
    ]
    if operator == "not":
        return f"not {parts[0]}" if len(parts) == 1 else f"not ({' and '.join(parts)})"
    return f" {operator} ".join(parts)
