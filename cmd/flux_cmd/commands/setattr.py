import flux
from flux_common.options import argument, option


def main(
    name: str = argument("NAME"),
    value: str = argument("VALUE"),
    force: bool = option("-f --force", "Set it even if the broker reads it only at its start."),
) -> None:
    """Set an attribute of the local broker.

    Example: flux setattr log-stderr-level 6
    """
    flux.Flux().rpc("attr.set", {"name": name, "value": value, "force": force}).get()
