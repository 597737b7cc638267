"""Runs a function as a command. ``syntax`` says how its parameters become options.

A command returns its exit code, or None. It reports bad input by raising ``OSError`` or
``ValueError`` with a sentence for the user.
"""

import sys
from collections.abc import Callable

from flux_cmd.framework.syntax import HelpWanted, Syntax, UsageError
from flux_cmd.framework.syntax import Options as Options
from flux_common.errors import describe

Function = Callable[..., int | None]

# flux-core writes these commands in Python, whose messages and usage errors look different.
_PYTHON_STYLE = {
    *("alloc", "batch", "bulksubmit", "cancel", "hostlist", "jobs", "pgrep", "pkill", "pstree"),
    *("queue", "resource", "run", "submit", "update", "uri", "watch"),
}
_running = "flux"


def warn(problem: str | BaseException, label: str = "ERROR") -> None:
    """Print one line on standard error, in the name of the running command."""
    from flux_cmd.display.terminal import printable

    text = printable(describe(problem) if isinstance(problem, BaseException) else problem)
    label = f"{label}: " if label and _running in _PYTHON_STYLE else ""
    name = "flux" if _running == "flux" else f"flux-{_running}"
    sys.stdout.flush()
    print(f"{name}: {label}{text}", file=sys.stderr, flush=True)


def run(function: Function, path: list[str], args: list[str]) -> int:
    global _running
    _running = path[0]
    try:
        keywords = Syntax(function, " ".join(path)).keywords(args)
    except HelpWanted:
        from flux_cmd.framework.help import command_help

        print(command_help(function, path))
        return 0
    except UsageError as error:
        warn(f"{error}. See 'flux {' '.join(path)} --help'")
        return 2 if _running in _PYTHON_STYLE else 1
    return function(**keywords) or 0
