"""What ``--requires`` may say of a node."""

from flux.job._building.query import Constraint, joined, parse_query
from flux_common.errors import describe
from flux_common.formats.hostlist import Hostlist
from flux_common.formats.idset import IDset
from flux_common.formats.jobspec.constraints import check_property


def parse_requirements(queries: list[str]) -> Constraint:
    """The constraint that holds where all the queries do."""
    parts = []
    for query in queries:
        try:
            parts.append(parse_query(query, _term))
        except (ValueError, OSError) as error:
            raise ValueError(f"--requires={query!r}: {describe(error)}") from None
    return _merged(joined("and", parts))


def _term(operator: str, operand: str) -> Constraint:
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
