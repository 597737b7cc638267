from typing import Annotated

from typer import Argument, Option

import flux
from flux_common.host.reading import read_lines
from flux_common.protocol.log import LEVEL_NAMES


def main(
    message: Annotated[list[str] | None, Argument(metavar="MESSAGE...")] = None,
    severity: Annotated[
        str, Option("-s", "--severity", metavar="LEVEL", help=f"{', '.join(LEVEL_NAMES)}.")
    ] = "notice",
    appname: Annotated[
        str, Option("-n", "--appname", metavar="NAME", help="The source to show.")
    ] = "logger",
) -> None:
    """Write a message, or the lines of standard input, to the broker's log.

    Example: flux logger --severity=warning the second stage begins
    """
    if severity.lower() not in LEVEL_NAMES:
        raise ValueError(f"invalid severity: Use {'|'.join(LEVEL_NAMES)}")
    entry = {"source": appname, "level": LEVEL_NAMES.index(severity.lower())}
    handle = flux.Flux()
    for line in " ".join(message).splitlines() if message else read_lines("-"):
        if line:
            handle.rpc("log.append", {**entry, "text": line}).get()
