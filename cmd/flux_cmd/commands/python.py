import os
import sys

import flux
from flux_cmd.framework.cli import replace_with
from flux_common.options import argument


def bindings_path() -> str:
    return os.path.dirname(flux.__path__[0])


def main(verbatim: list[str] | None = argument("ARGS...", None)) -> int:
    """Run the Python interpreter that Flux is installed in.

    The arguments are Python's, except that --get-path prints the directory that holds the flux
    package, and --list-versions prints the interpreter's version.

    Example: flux python -c 'import flux; print(flux.Flux().attr_get("size"))'
    """
    if verbatim == ["--get-path"]:
        print(bindings_path())
    elif verbatim == ["--list-versions"]:
        print(f"python{sys.version_info.major}.{sys.version_info.minor}")
    else:
        return replace_with([sys.executable, *(verbatim or [])])
    return 0
