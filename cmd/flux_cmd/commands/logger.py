import flux
from flux_common.host.reading import read_lines
from flux_common.options import argument, option
from flux_common.protocol.log import LEVEL_NAMES


def main(
    message: list[str] | None = argument("MESSAGE...", None),
    severity: str = option("-s --severity=LEVEL", f"{', '.join(LEVEL_NAMES)}.", "notice"),
    appname: str = option("-n --appname=NAME", "The source to show.", "logger"),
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
