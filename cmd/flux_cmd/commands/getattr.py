from typing import Annotated

from typer import Argument

import flux


def main(name: Annotated[str, Argument(metavar="NAME")]) -> None:
    """Print an attribute of the local broker.

    Example: flux getattr size
    """
    print(flux.Flux().attr_get(name))
