import syslog
import time
from collections.abc import Iterable, Iterator
from typing import Annotated

from typer import Option

import flux
from flux_cmd.display.terminal import Color, paint, printable, wants_color
from flux_common.constants import FLUX_RPC_STREAMING
from flux_common.protocol.log import Entry, format_entry

_GREEN, _YELLOW, _BOLD_GREEN = "32", "33", "1;32"
_LEVEL_STYLES = {
    **dict.fromkeys(range(syslog.LOG_ERR), "1;31"),
    syslog.LOG_ERR: "31",
    syslog.LOG_WARNING: "1",
    syslog.LOG_DEBUG: "34",
}


def _lines(entries: Iterable[Entry], human: bool, delta: bool, colored: bool) -> Iterator[str]:
    """In human form, the first entry of each minute has the time, and the others an offset."""
    origin = 0.0
    for entry in entries:
        if not human:
            stamp = paint(format_entry(entry).partition(" ")[0], _GREEN, colored)
        elif entry.time // 60 != origin // 60:
            minute = time.strftime("[%b%d %H:%M]", time.localtime(entry.time))
            stamp, origin = paint(minute, _BOLD_GREEN, colored), entry.time
        else:
            stamp = paint(f"[{entry.time - origin:+11.6f}]", _GREEN, colored)
        if delta:
            origin = entry.time
        text = "\n".join(map(printable, entry.text.splitlines()))
        text = paint(text, _LEVEL_STYLES.get(entry.level), colored)
        yield f"{stamp} {paint(printable(entry.origin), _YELLOW, colored)}: {text}"


def main(
    clear: Annotated[bool, Option("-C", "--clear", help="Empty the log.")] = False,
    read_clear: Annotated[
        bool, Option("-c", "--read-clear", help="Print the log, and empty it.")
    ] = False,
    follow: Annotated[bool, Option("-f", "--follow", help="Wait for more entries.")] = False,
    new: Annotated[bool, Option("-n", "--new", help="Follow, and skip what is there.")] = False,
    human: Annotated[bool, Option("-H", "--human", help="Show short, relative times.")] = False,
    delta: Annotated[
        bool, Option("-d", "--delta", help="With --human, time each entry from the last.")
    ] = False,
    color: Color = None,
) -> None:
    """Print the log of the local broker.

    Example: flux exec flux dmesg | sort
    """
    if delta and not human:
        raise ValueError("--delta can only be used with --human")
    colored, handle = wants_color(color), flux.Flux()
    if clear:
        handle.rpc("log.clear").get()
        return
    request = {"follow": follow or new, "new": new, "clear": read_clear}
    responses = handle.rpc("log.dmesg", request, flags=FLUX_RPC_STREAMING)._stream()
    entries = (Entry(*fields) for response in responses for fields in response["entries"])
    for line in _lines(entries, human, delta, colored):
        print(line, flush=follow or new)
