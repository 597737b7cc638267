from typing import Annotated

from typer import Argument

from flux.job import JobID
from flux_cmd.display.id_spelling import given_or_piped


def main(jobids: Annotated[list[str] | None, Argument(metavar="[JOBID]...")] = None) -> None:
    """Print the names of jobs' KVS namespaces. With no ids, read them from standard input.

    Example: flux kvs dir -N $(flux job namespace $(flux job last))
    """
    for text in given_or_piped(jobids):
        print(f"job-{JobID(text).dec}")
