from typing import Annotated

from typer import Option

import flux


def main(
    values: Annotated[bool, Option("-v", "--values", help="Show the values too.")] = False,
) -> None:
    """List the attributes of the local broker.

    Example: flux lsattr --values
    """
    for name, value in sorted(flux.Flux().rpc("attr.list").get().items()):
        print(f"{name:<39} {value}" if values else name)
