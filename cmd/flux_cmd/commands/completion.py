"""Completion for shells. What it offers comes from the commands' own declarations."""

from importlib.resources import files
from typing import Any, Literal

import flux
from flux_cmd.framework import dispatch
from flux_cmd.framework.syntax import Parameter, Syntax
from flux_common.constants import FLUX_JOB_STATE_ACTIVE
from flux_common.options import argument, option

_MAX_JOBS_OFFERED = 200


def main(
    shell: Literal["bash", "zsh"] = argument("[bash|zsh]", "bash"),
    line: str | None = option("--line=LINE", ""),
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


def candidates(words: list[str]) -> list[str]:
    """The words are those after ``flux``. With no candidates, the shell offers file names."""
    *before, last = words
    while before and before[0].startswith("-"):
        del before[0]
    if before[:1] == ["help"]:
        del before[0]
    try:
        target, path = dispatch.resolve(before)
        if callable(target):
            found = _within(Syntax(target), before[len(path) :], last, path[0])
        else:
            found = dispatch.names(target)
    except (OSError, ValueError):
        return []
    return sorted(word for word in found if word.startswith(last))


def _within(syntax: Syntax, before: list[str], last: str, command: str) -> list[str]:
    awaiting: Parameter | None = None
    position = 0
    for word in before:
        option = None if awaiting else syntax.options.get(word)
        position += not awaiting and not word.startswith("-")
        awaiting = option if option and option.takes_value and option.metavar[0] != "[" else None
    if position and any(a.name in ("command", "verbatim") for a in syntax.arguments[:position]):
        return []
    if awaiting:
        return _values(awaiting, last, command)
    flag, equals, start = last.partition("=")
    if equals and flag in syntax.options:
        return [f"{flag}={value}" for value in _values(syntax.options[flag], start, command)]
    if last.startswith("-"):
        shown = {flag: o for flag, o in syntax.options.items() if o.declared.help}
        return [
            "--help",
            *(flag + "=" * o.takes_value for flag, o in shown.items() if flag.startswith("--")),
        ]
    remaining = syntax.arguments[position:] or [a for a in syntax.arguments if a.is_list]
    return _values(remaining[0], last, command) if remaining else []


def _values(parameter: Parameter, start: str, command: str) -> list[Any]:
    if "JOBID" in parameter.metavar:
        from flux.job import JobID, job_list

        active = job_list(flux.Flux(), _MAX_JOBS_OFFERED, [], states=FLUX_JOB_STATE_ACTIVE)
        return [str(JobID(job["id"])) for job in active.get_jobs()]
    if command == "kvs" and "KEY" in parameter.metavar:
        return _keys(start.rpartition(".")[0])
    if command in ("getattr", "setattr") and parameter.name == "name":
        return list(flux.Flux().rpc("attr.list").get())
    return list(parameter.choices)


def _keys(directory: str) -> list[str]:
    from flux.kvs import get_dir

    listing = get_dir(flux.Flux(), directory)
    values, directories = listing.list_all()
    return [listing.key_at(name) for name in (*values, *(f"{name}." for name in directories))]
