from typing import Annotated

from typer import Argument, Option

import flux


def main(
    name: Annotated[str, Argument(metavar="NAME")],
    value: Annotated[str, Argument(metavar="VALUE")],
    force: Annotated[
        bool, Option("-f", "--force", help="Set it even if the broker reads it only at its start.")
    ] = False,
) -> None:
    """Set an attribute of the local broker.

    Example: flux setattr log-stderr-level 6
    """
    flux.Flux().rpc("attr.set", {"name": name, "value": value, "force": force}).get()
