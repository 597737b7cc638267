from importlib.resources import files
from typing import Annotated, Literal

from typer import Argument, Option

from flux_cmd.framework.completion import candidates


def main(
    shell: Annotated[Literal["bash", "zsh"], Argument(metavar="[bash|zsh]")] = "bash",
    line: Annotated[str | None, Option("--line", hidden=True)] = None,
) -> None:
    """Print the script that makes a shell complete commands, options, job ids and keys.

    Example: eval "$(flux completion bash)"
    """
    if line is not None:
        words = line.split()[1:] + [""] * line[-1:].isspace()
        for candidate in candidates(words) if words else ():
            print(candidate)
    else:
        print(files("flux_etc").joinpath(f"completion.{shell}").read_text(), end="")
