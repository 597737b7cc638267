"""How options are declared: as the defaults of a command's parameters, or of a class's fields.

    def main(
        jobid: str = argument("JOBID"),
        count: int = option("-c --count=N", "Print N lines.", 10, min=1),
        quiet: bool = option("-q --quiet", "Print no warnings."),
    ) -> None: ...

The type is ``str``, ``int``, ``float``, ``bool``, a ``Literal``, or a list of one of these, which
may be given many times. An ``int`` that takes no value counts how often it is given. Parsing, help
and completion all follow from the declaration: see ``flux_cmd.framework.syntax``.
"""

from typing import Any, NamedTuple

#: The default of an argument that must be given.
REQUIRED: Any = object()


class Declaration(NamedTuple):
    #: Empty for an argument.
    flags: list[str]
    #: What stands for the value in the help. It is empty if there is no value.
    metavar: str
    help: str
    default: Any
    min: float | None = None
    max: float | None = None


def option(usage: str, help: str, default: Any = None, **bounds: float) -> Any:
    """One that is written as ``-q --queue=NAME``, or ``--requeue``. Without help it is hidden."""
    flags, _, metavar = usage.partition("=")
    return Declaration(flags.split(), metavar, help, default if metavar else False, **bounds)


def argument(metavar: str, default: Any = REQUIRED) -> Any:
    return Declaration([], metavar, "", default)


class Options:
    """Options that belong together. It is like a dataclass, but much quicker to define."""

    #: The type and declaration of each field, inherited ones too. (Annotations would be fields.)
    declared = dict[str, tuple[Any, Declaration]]()  # noqa: RUF012
    #: The long options as they stood on the command line, for those whose order matters.
    given = list[str]()  # noqa: RUF012

    def __init_subclass__(cls) -> None:
        bases = [base for base in cls.__bases__ if issubclass(base, Options)]
        cls.declared = {name: each for base in bases for name, each in base.declared.items()}
        for name, kind in cls.__annotations__.items():
            cls.declared[name] = kind, (declaration := getattr(cls, name))
            setattr(cls, name, declaration.default)

    def __init__(self, **options: Any) -> None:
        if unknown := options.keys() - self.declared.keys():
            raise TypeError(f"there is no option {min(unknown)}")
        vars(self).update(options)
