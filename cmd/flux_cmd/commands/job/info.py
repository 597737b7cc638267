import json
import sys
from typing import Annotated

from typer import Argument, Option

import flux
from flux._jobs.eventlog import compact_json
from flux.util import set_treedict
from flux_cmd.job_records import read_events, read_value

# For the keys that are amended by events: the event, and where its context applies.
_UPDATES = {"jobspec": ("jobspec-update", ""), "R": ("resource-update", "execution.")}


def main(
    jobid: Annotated[str, Argument(metavar="JOBID")],
    key: Annotated[str, Argument(metavar="KEY")],
    original: Annotated[
        bool, Option("-o", "--original", help="The jobspec as it was submitted.")
    ] = False,
    base: Annotated[
        bool, Option("-b", "--base", help="The jobspec or R without later updates.")
    ] = False,
) -> None:
    """Print one of a job's records: jobspec, R, eventlog, guest.exec.eventlog or guest.output.

    Example: flux job info $(flux job last) R
    """
    handle = flux.Flux()
    pieces = read_value(handle, jobid, key)
    if key not in _UPDATES:
        sys.stdout.buffer.writelines(pieces)
        return
    text = b"".join(pieces).decode()
    name, prefix = _UPDATES[key]
    events = () if original or base else read_events(handle, jobid)
    if updates := [event.context for event in events if event.name == name]:
        record = json.loads(text)
        for path, value in (item for update in updates for item in update.items()):
            set_treedict(record, prefix + path, value)
        text = compact_json(record)
    print(text)
