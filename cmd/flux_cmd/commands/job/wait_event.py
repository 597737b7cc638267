import errno
from typing import Annotated, Any

from typer import Argument, Option

import flux
from flux_cmd.display.event_format import EventOptions
from flux_cmd.jobs.records import PATH_HELP, deadline_after, read_events
from flux_common.formats.eventlog import compact_json


def main(
    jobid: Annotated[str, Argument(metavar="JOBID")],
    name: Annotated[str, Argument(metavar="EVENT")],
    style: EventOptions,
    timeout: Annotated[
        str | None, Option("-t", "--timeout", metavar="DURATION", help="Fail after this long.")
    ] = None,
    match_context: Annotated[
        list[str] | None,
        Option("-m", "--match-context", metavar="KEY=VALUE", help="What its context must hold."),
    ] = None,
    count: Annotated[
        int, Option("-c", "--count", metavar="N", min=1, help="Wait for the Nth such event.")
    ] = 1,
    quiet: Annotated[bool, Option("-q", "--quiet", help="Do not print the event.")] = False,
    verbose: Annotated[bool, Option("-v", "--verbose", help="Print the events before it.")] = False,
    path: Annotated[str, Option("-p", "--path", metavar="PATH", help=PATH_HELP)] = "eventlog",
    waitcreate: Annotated[
        bool, Option("-W", "--waitcreate", help="Wait for the log, if it does not exist.")
    ] = False,
) -> None:
    """Wait for an event of a job, and print it. Fail if the job ends without one.

    Example: flux job wait-event -t 1m $(flux job last) start
    """
    formatter, deadline = style.formatter(), deadline_after(timeout)
    wanted = [term.partition("=") for term in match_context or ()]
    if not all(equals for _, equals, _ in wanted):
        raise ValueError("--match-context must be KEY=VALUE")
    try:
        for event in read_events(flux.Flux(), jobid, path, True, waitcreate, deadline):
            formatter.note(event)
            if event.name == name and all(_holds(event.context, k, v) for k, _, v in wanted):
                count -= 1
            if verbose if count else not quiet:
                print(formatter.line(event), flush=True)
            if not count:
                return
    except TimeoutError:
        raise OSError(errno.ETIMEDOUT, f"wait-event timeout on event '{name}'") from None
    raise OSError(errno.ENODATA, f"event '{name}' never received")


def _holds(context: dict[str, Any], key: str, text: str) -> bool:
    return key in context and text in (context[key], compact_json(context[key]))
