from typing import Annotated

from typer import Argument, Option

import flux
from flux.uri import FluxURIResolver
from flux_cmd.display.terminal import shown_name


def main(
    target: Annotated[str, Argument(metavar="TARGET")],
    remote: Annotated[bool, Option("--remote", help="Print it as ssh://HOST/PATH.")] = False,
    local: Annotated[bool, Option("--local", help="Print it as local:///PATH.")] = False,
    wait: Annotated[bool, Option("--wait", help="Wait for the job's instance to start.")] = False,
) -> None:
    """Print the URI at which an instance is reached.

    TARGET is a job id, a path of them such as ID/ID, .. or /, pid:PID, slurm:JOBID, dir:DIR for
    a directory of flux serve, or a URI.

    Example: flux uri --wait $(flux batch -n4 work.sh)
    """
    if local and remote:
        raise ValueError("--local and --remote exclude each other")
    if target.startswith("dir:"):
        flux.Flux(target).close()  # A leader that was killed has left its contact file behind.
    elif "://" not in target:
        for flag in ["wait"] * wait + ["local"] * local:
            target += f"{'&' if '?' in target else '?'}{flag}"
    uri = FluxURIResolver().resolve(target)
    print(shown_name(str(uri.local if local else uri.remote if remote else uri)))
