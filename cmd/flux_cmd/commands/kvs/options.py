"""What the subcommands of ``flux kvs`` share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from typer import Argument, Option

from flux_cmd.framework.cli import Options
from flux_common.errors import describe

Namespace = Annotated[
    str | None,
    Option("-N", "--namespace", metavar="NAME", help="By default FLUX_KVS_NAMESPACE, or primary."),
]
Keys = Annotated[list[str], Argument(metavar="KEY...")]
Waitcreate = Annotated[bool, Option("-W", "--waitcreate", help="Wait for the key to exist.")]
Sequence = Annotated[bool, Option("-s", "--sequence", help="Print the version of the KVS.")]


class CommitOptions(Options):
    namespace: Namespace = None
    sequence: Sequence = False


@contextmanager
def about(subject: str) -> Iterator[None]:
    """Have errors name their key."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise OSError(error.errno, f"{subject}: {describe(error)}") from None
