"""Whether any node that may yet join a served instance could meet a constraint.

Such a node may have any size and any host name. So a job is refused only if it asks for a property
that the configuration gives to no host, or for ranks that will not run jobs again.
"""

from flux_common.formats.idset import IDset
from flux_common.formats.jobspec.constraints import Constraint
from flux_common.protocol.sched import Prospects


def could_be_met(constraint: Constraint, prospects: Prospects) -> bool:
    """Errs on the side of yes: each term is judged by itself, and a negation is always possible."""
    match constraint:
        case ("properties", *names):
            return all(name[0] == "^" or name in prospects.properties for name in names)
        case ("ranks", *idsets):
            return any(IDset(idset) - prospects.retired for idset in idsets)
        case ("and", *terms):
            return all(could_be_met(term, prospects) for term in terms)
        case ("or", *terms) if terms:
            return any(could_be_met(term, prospects) for term in terms)
    return True
