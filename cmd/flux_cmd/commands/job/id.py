from typing import Annotated

from typer import Argument, Option

from flux.job import JobID
from flux_cmd.display.id_spelling import given_or_piped

_FORMS = ("dec", "f58", "f58plain", "hex", "dothex", "kvs")


def main(
    jobids: Annotated[list[str] | None, Argument(metavar="[JOBID]...")] = None,
    to: Annotated[str, Option("-t", "--to", metavar="FORM", help=f"{', '.join(_FORMS)}.")] = "dec",
) -> None:
    """Write job ids in another form. With none given, read them from standard input.

    Example: flux job id --to=hex $(flux job last)
    """
    if to not in _FORMS:
        raise ValueError(f"--to={to} is not supported: use one of {', '.join(_FORMS)}")
    for text in given_or_piped(jobids):
        print(JobID(text).encode(to))
