import re
from typing import Annotated

from typer import Argument

import flux
from flux.job import JobID

_NUMBER = r"\s*(-?\d{1,18})?\s*"
_ALL = -1


def main(which: Annotated[str, Argument(metavar="[N|SLICE]")] = "1") -> None:
    """Print the id of the last job submitted, or of the last N, the latest first.

    A slice such as [::-1] picks from the list of all of them, as in Python.

    Example: flux job attach $(flux job last)
    """
    text = f"[:{which}]" if which.isdecimal() else which
    if not (match := re.fullmatch(rf"\[{_NUMBER}:{_NUMBER}(?::{_NUMBER})?\]", text)):
        raise ValueError(f"{which!r} is neither a count nor a slice, such as [0:4]")
    start, stop, step = (None if part is None else int(part) for part in match.groups())
    from_the_front = stop is not None and min(start or 0, stop, step or 0) >= 0
    latest = flux.Flux().rpc("job-list.latest", {"count": stop if from_the_front else _ALL})
    if not (ids := latest.get()["ids"][start:stop:step]):
        raise ValueError("job history is empty")
    print("\n".join(JobID(jobid).f58 for jobid in ids))
