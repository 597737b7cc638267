from typing import Annotated

from typer import Argument

from flux.job import JobID
from flux_cmd.values import ids_or_stdin


def main(jobids: Annotated[list[str] | None, Argument(metavar="[JOBID]...")] = None) -> None:
    """Print the names of jobs' KVS namespaces. With no ids, read them from standard input.

    Example: flux kvs dir -N $(flux job namespace $(flux job last))
    """
    for text in ids_or_stdin(jobids):
        print(f"job-{JobID(text).dec}")
