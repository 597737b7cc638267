from typing import Annotated

from typer import Argument

import flux
from flux_cmd.jobs import control
from flux_cmd.jobs.control import Force, Message, Severity, States, User


def main(
    kind: Annotated[str, Argument(metavar="TYPE")],
    words: Annotated[list[str] | None, Argument(metavar="[MESSAGE]...")] = None,
    severity: Severity = 7,
    message: Message = None,
    states: States = None,
    user: User = None,
    force: Force = False,
) -> None:
    """Raise an exception on all active jobs. The default severity, 7, only logs it.

    Example: flux job raiseall -f -s 0 -S pending maintenance the disk is full
    """
    note = control.note_from(message, words or [])
    exception = {"type": kind, "severity": severity, "note": note}
    count = control.raise_on_all(flux.Flux(), exception, states, user, dry_run=not force)
    control.report_bulk(count, force, "Raised exception on")
