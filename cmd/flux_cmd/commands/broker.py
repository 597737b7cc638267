from typing import Annotated

from typer import Argument

from flux_broker.process import run_broker
from flux_cmd.starting import BrokerOptions, find_other_copies, prepare


def main(
    options: BrokerOptions,
    command: Annotated[list[str] | None, Argument(metavar="[COMMAND...]")] = None,
) -> int:
    """Run one broker, as flux start does without --test-size.

    Example: srun -N4 --mpi=pmi2 flux broker ./workflow.sh
    """
    launch = prepare(options, command or [], {})
    return run_broker(launch, find_other_copies(launch))
