import os

from flux_broker.boot import certificate
from flux_common.options import argument, option


def main(
    path: str = argument("PATH"),
    name: str | None = option("-n --name=NAME", "Name it; by default, this host."),
    meta: list[str] | None = option("--meta=KEY=VALUE,...", "Add notes to it."),
) -> None:
    """Make the certificate that the brokers of a [bootstrap] table share.

    Example: flux keygen ~/flux/curve.cert
    """
    metadata = {"name": name or os.uname().nodename}
    for pair in (pair for pairs in meta or [] for pair in pairs.split(",")):
        key, _, metadata[key] = pair.partition("=")
    certificate.save(path, certificate.Keys.generate(), metadata)
