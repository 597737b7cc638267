from typing import Annotated

from typer import Option

import flux
from flux_cmd.display.id_spelling import respelt_attribute
from flux_cmd.display.terminal import shown_name


def main(
    values: Annotated[bool, Option("-v", "--values", help="Show the values too.")] = False,
) -> None:
    """List the attributes of the local broker.

    Example: flux lsattr --values
    """
    for name, value in sorted(flux.Flux().rpc("attr.list").get().items()):
        print(shown_name(f"{name:<39} {respelt_attribute(name, value)}" if values else name))
