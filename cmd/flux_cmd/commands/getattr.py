from typing import Annotated

from typer import Argument

import flux
from flux_cmd.display.id_spelling import respelt_attribute
from flux_cmd.display.terminal import shown_value


def main(name: Annotated[str, Argument(metavar="NAME")]) -> None:
    """Print an attribute of the local broker.

    Example: flux getattr size
    """
    print(shown_value(respelt_attribute(name, flux.Flux().attr_get(name))))
