"""Turns a function into a command, with typer, and mends typer where Flux's commands differ.

* A long option may be abbreviated.
* Options stop at the first word of a parameter named ``command``: the rest is the user's.
* A parameter named ``verbatim`` gets all the words, options too, unless they are just ``--help``.
* An option whose metavar is in brackets, like ``[WHEN]``, may go without a value, and is then "".
* A parameter whose type is an ``Options`` class stands for all the options declared in it.

A command returns its exit code, or None. It reports bad input by raising ``OSError`` or
``ValueError`` with a sentence for the user.
"""

import inspect
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from flux._errors import describe

Function = Callable[..., int | None]

# flux-core writes these commands in Python, whose messages and usage errors look different.
_PYTHON_STYLE = {
    "alloc",
    "batch",
    "bulksubmit",
    "cancel",
    "jobs",
    "queue",
    "resource",
    "run",
    "submit",
}
_running = "flux"


class Options:
    """Options that commands share: annotated attributes, with their defaults."""

    #: The long options as they stood on the command line, for those whose order matters.
    given: list[str]


def warn(problem: str | BaseException) -> None:
    """Print one line on standard error, in the name of the running command."""
    text = describe(problem) if isinstance(problem, BaseException) else problem
    label = "ERROR: " if _running in _PYTHON_STYLE else ""
    name = "flux" if _running == "flux" else f"flux-{_running}"
    sys.stdout.flush()
    print(f"{name}: {label}{text}", file=sys.stderr)


ColorOption = Annotated[
    str, typer.Option("-L", "--color", metavar="[WHEN]", help="Color: always, never or auto.")
]


def wants_color(when: str) -> bool:
    if when not in ("", "always", "never", "auto"):
        raise ValueError(f"--color must be always, never or auto, not {when!r}")
    if when == "auto":
        return sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    return when != "never"


class FluxCommand(TyperCommand):
    given: list[str]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = {
            name: parameter
            for parameter in self.get_params(ctx)
            if isinstance(parameter, TyperOption)
            for name in parameter.opts
        }
        self.given = []
        if any(p.name == "verbatim" for p in self.params) and args != ["--help"]:
            args = ["--", *args]
        mended: list[str] = []
        words = iter(args)
        for word in words:
            if word == "--" or (not word.startswith("-") and not ctx.allow_interspersed_args):
                mended += [word, *words]
            elif word.startswith("--"):
                name, equals, value = word.partition("=")
                name = _unabbreviated(name, options)
                self.given.append(name)
                mended += _with_value(
                    name + equals + value, None if equals else options.get(name), words
                )
            elif word.startswith("-"):
                mended += _with_value(word, _awaiting_value(word, options), words)
            else:
                mended.append(word)
        return super().parse_args(ctx, mended)


def _takes_value(option: TyperOption | None) -> bool:
    return option is not None and not (option.is_flag or option.count)


def _unabbreviated(name: str, options: dict[str, TyperOption]) -> str:
    matches = [name] if name in options else [full for full in options if full.startswith(name)]
    if len({id(options[full]) for full in matches}) > 1:
        raise typer.TyperException(f"{name} is ambiguous: it could be {', '.join(sorted(matches))}")
    return matches[0] if matches else name


def _awaiting_value(cluster: str, options: dict[str, TyperOption]) -> TyperOption | None:
    """The option at the end of a word like ``-vn``, unless its value is in that word too."""
    for position, letter in enumerate(cluster[1:], 2):
        if _takes_value(option := options.get(f"-{letter}")):
            return option if position == len(cluster) else None
    return None


def _with_value(word: str, option: TyperOption | None, rest: Any) -> list[str]:
    if option is None or not _takes_value(option):
        return [word]
    if (option.metavar or "").startswith("["):
        return [word, ""]
    return [word, *([value] if (value := next(rest, None)) is not None else [])]


def _declared(group: type[Options]) -> dict[str, Any]:
    hints = (inspect.get_annotations(base) for base in reversed(group.__mro__[:-2]))
    return {name: hint for some in hints for name, hint in some.items()}


def build(function: Function) -> Any:
    """The typer command for a function."""
    parameters, groups = [], {}
    for parameter in inspect.signature(function).parameters.values():
        group = parameter.annotation
        if type(group) is type and issubclass(group, Options):
            groups[parameter.name] = group
            parameters += [
                parameter.replace(name=name, annotation=hint, default=getattr(group, name))
                for name, hint in _declared(group).items()
            ]
        else:
            parameters.append(parameter)

    def call(**values: Any) -> int | None:
        for name, group in groups.items():
            options = group()
            vars(options).update({key: values.pop(key) for key in _declared(group)})
            options.given = command.given
            values[name] = options
        return function(**values)

    keyword_only = [p.replace(kind=inspect.Parameter.KEYWORD_ONLY) for p in parameters]
    call.__signature__ = inspect.Signature(keyword_only)  # type: ignore[attr-defined]
    call.__annotations__ = {}
    settings = {
        "help_option_names": ["-h", "--help"],
        "allow_interspersed_args": all(p.name != "command" for p in parameters),
    }
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command(cls=FluxCommand, help=function.__doc__, context_settings=settings)(call)
    command: Any = typer.main.get_command(app)
    return command


def run(function: Function, path: list[str], args: list[str]) -> int:
    global _running
    _running = path[0]
    command = build(function)
    try:
        context = command.make_context(" ".join(["flux", *path]), args)
    except typer.Exit as finished:
        return finished.exit_code
    except typer.TyperException as error:
        warn(f"{error.format_message().rstrip('.')}. See 'flux {' '.join(path)} --help'")
        return 2 if _running in _PYTHON_STYLE else 1
    with context:
        return command.invoke(context) or 0
