"""Read, watch and add to keys that hold an eventlog (RFC 18)."""

import errno
import json
import math
import time
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any

from typer import Argument, Option

import flux
from flux.kvs._changes import ChangeDecoder
from flux.kvs._requests import ChangeStream, CommitFuture, Operation
from flux_cmd.commands.kvs.options import Namespace, Waitcreate
from flux_cmd.display import terminal
from flux_cmd.display.event_format import LAST_DATE, EventFormatter, EventStyle
from flux_cmd.framework.cli import about, reworded
from flux_cmd.framework.values import results_within
from flux_common.errors import plain
from flux_common.formats.eventlog import compact_json
from flux_common.formats.units import parse_fsd
from flux_common.protocol.kvs import Change

_Key = Annotated[str, Argument(metavar="KEY")]


class ReadOptions(EventStyle):
    namespace: Namespace = None
    waitcreate: Waitcreate = False
    unformatted: Annotated[bool, Option("-u", "--unformatted", help="Print JSON.")] = False

    def formatter(self) -> EventFormatter:
        return EventFormatter(
            "json" if self.unformatted else "text",
            "human" if self.human else "raw",
            terminal.wants_color(self.color),
        )

    def events(self, key: str, watch: bool, timeout: float = math.inf) -> Iterator[dict[str, Any]]:
        decoder = ChangeDecoder(
            key, self.namespace, None, self.waitcreate, appends=True, watch=watch or self.waitcreate
        )
        for change in results_within(ChangeStream(flux.Flux(), decoder), timeout):
            if change.removed:
                raise plain(errno.ENOENT)
            yield from map(_parse, change.raw.splitlines())
            if not watch:
                return


def _parse(line: bytes) -> dict[str, Any]:
    try:
        event = json.loads(line)
    except (ValueError, RecursionError):
        event = None
    match event:
        case {"timestamp": int() | float(), "name": str()} if isinstance(
            event.get("context", {}), dict
        ):
            return dict(event)
    raise OSError(errno.EINVAL, "cannot decode improperly formatted eventlog")


def get(
    options: ReadOptions,
    key: _Key,
    watch: Annotated[bool, Option("-w", "--watch", help="Print later events too.")] = False,
    count: Annotated[
        int, Option("-c", "--count", metavar="N", min=0, help="With --watch, stop after N events.")
    ] = 0,
    stream: Annotated[
        bool, Option("-S", "--stream", help="Fetch the log in pieces, as is always done.")
    ] = False,
) -> None:
    """Print an eventlog.

    Example: flux kvs eventlog get --watch --human stages
    """
    formatter = options.formatter()
    with about(key):
        for event in islice(options.events(key, watch), count if watch and count else None):
            print(formatter.line(event), flush=watch)


def wait_event(
    options: ReadOptions,
    key: _Key,
    name: Annotated[str, Argument(metavar="EVENT")],
    timeout: Annotated[
        str, Option("-t", "--timeout", metavar="SECONDS", help="Fail after this long.")
    ] = "inf",
    quiet: Annotated[bool, Option("-q", "--quiet", help="Do not print the event.")] = False,
    verbose: Annotated[bool, Option("-v", "--verbose", help="Print earlier events.")] = False,
) -> None:
    """Wait until an eventlog has an event of some name.

    Example: flux kvs eventlog wait-event --waitcreate --timeout=60 stages done
    """
    formatter = options.formatter()
    with reworded(TimeoutError, f"wait-event timeout on event '{name}'"), about(key):
        for event in options.events(key, True, parse_fsd(timeout)):
            if not quiet if event["name"] == name else verbose:
                print(formatter.line(event), flush=True)
            if event["name"] == name:
                return
    raise ValueError(f"{key}: its job has ended with no event '{name}'")


def append(
    key: _Key,
    name: Annotated[str, Argument(metavar="NAME")],
    context: Annotated[list[str] | None, Argument(metavar="[CONTEXT...]")] = None,
    namespace: Namespace = None,
    timestamp: Annotated[
        float | None,
        Option(
            "-t", "--timestamp", metavar="SECONDS", min=0, max=LAST_DATE, help="By default, now."
        ),
    ] = None,
) -> None:
    """Add an event to an eventlog. Its context is a JSON object.

    Example: flux kvs eventlog append stages done '{"stage": 2}'
    """
    event: dict[str, Any] = {"timestamp": timestamp or time.time(), "name": name}
    if context:
        try:
            event["context"] = json.loads(" ".join(context))
            json.dumps(event, allow_nan=False)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the context is not JSON: {error}") from None
        if not isinstance(event["context"], dict):
            raise ValueError("the context must be a JSON object")
    line = Operation(key, Change.APPEND, f"{compact_json(event)}\n".encode())
    handle = flux.Flux()
    with about(key):
        CommitFuture(handle, [line], namespace).get()


COMMANDS = {"get": get, "append": append, "wait-event": wait_event}
