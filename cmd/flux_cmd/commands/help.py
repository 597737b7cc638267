from typing import Annotated

from typer import Argument

from flux_cmd.framework import dispatch
from flux_cmd.framework.help import command_help, group_help


def main(words: Annotated[list[str] | None, Argument(metavar="COMMAND...")] = None) -> None:
    """Tell what a command does, or list the commands.

    Example: flux help kvs get
    """
    target, path = dispatch.resolve(words or [])
    print(command_help(target, path) if callable(target) else group_help(target, path))
