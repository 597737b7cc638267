"""The options and arguments that the subcommands of ``flux kvs`` share."""

from typing import Annotated

from typer import Argument, Option

Namespace = Annotated[
    str | None,
    Option("-N", "--namespace", metavar="NAME", help="By default FLUX_KVS_NAMESPACE, or primary."),
]
Keys = Annotated[list[str], Argument(metavar="KEY...")]
Waitcreate = Annotated[bool, Option("-W", "--waitcreate", help="Wait for the key to exist.")]
Sequence = Annotated[bool, Option("-s", "--sequence", help="Print the version of the KVS.")]
