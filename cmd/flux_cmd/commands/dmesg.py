import sys
import syslog
import time
from typing import Annotated

from typer import Option

import flux
from flux_cmd.display.terminal import COLOR_HELP, printable, wants_color
from flux_common.constants import FLUX_RPC_STREAMING
from flux_common.protocol.log import Entry, format_entry

_GREEN, _YELLOW, _BOLD_GREEN = "32", "33", "1;32"
_LEVEL_STYLES = {
    **dict.fromkeys(range(syslog.LOG_ERR), "1;31"),
    syslog.LOG_ERR: "31",
    syslog.LOG_WARNING: "1",
    syslog.LOG_DEBUG: "34",
}


class _Formatter:
    """In human form, the first entry of each minute has the time, and the others an offset."""

    def __init__(self, human: bool, delta: bool, color: bool) -> None:
        self._human = human
        self._delta = delta
        self._color = color
        self._mark = 0.0

    def line(self, entry: Entry) -> str:
        if not self._human:
            stamp = self._paint(_GREEN, format_entry(entry).partition(" ")[0])
        elif entry.time // 60 != self._mark // 60:
            minute = time.strftime("[%b%d %H:%M]", time.localtime(entry.time))
            stamp, self._mark = self._paint(_BOLD_GREEN, minute), entry.time
        else:
            stamp = self._paint(_GREEN, f"[{entry.time - self._mark:+11.6f}]")
        if self._delta:
            self._mark = entry.time
        text = "\n".join(map(printable, entry.text.splitlines()))
        text = self._paint(_LEVEL_STYLES.get(entry.level), text)
        return f"{stamp} {self._paint(_YELLOW, printable(entry.origin))}: {text}"

    def _paint(self, style: str | None, text: str) -> str:
        return f"\033[{style}m{text}\033[0m" if self._color and style else text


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
    color: Annotated[str | None, Option("-L", "--color", metavar="[WHEN]", help=COLOR_HELP)] = None,
) -> None:
    """Print the log of the local broker.

    Example: flux exec flux dmesg | sort
    """
    if delta and not human:
        raise ValueError("--delta can only be used with --human")
    formatter = _Formatter(human, delta, wants_color(color))
    handle = flux.Flux()
    if clear:
        handle.rpc("log.clear").get()
        return
    request = {"follow": follow or new, "new": new, "clear": read_clear}
    for response in handle.rpc("log.dmesg", request, flags=FLUX_RPC_STREAMING)._stream():
        for entry in response["entries"]:
            print(formatter.line(Entry(*entry)))
        sys.stdout.flush()
