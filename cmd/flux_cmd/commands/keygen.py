import os
from typing import Annotated

from typer import Argument, Option

from flux_broker.boot import certificate


def main(
    path: Annotated[str, Argument(metavar="PATH")],
    name: Annotated[
        str | None, Option("-n", "--name", metavar="NAME", help="Name it; by default, this host.")
    ] = None,
    meta: Annotated[
        list[str] | None, Option("--meta", metavar="KEY=VALUE,...", help="Add notes to it.")
    ] = None,
) -> None:
    """Make the certificate that the brokers of a [bootstrap] table share.

    Example: flux keygen ~/flux/curve.cert
    """
    metadata = {"name": name or os.uname().nodename}
    for pair in (pair for pairs in meta or [] for pair in pairs.split(",")):
        key, _, metadata[key] = pair.partition("=")
    certificate.save(path, certificate.Keys.generate(), metadata)
