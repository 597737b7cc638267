from typing import Annotated, Literal

from typer import Argument, Option

from flux_broker.start import BrokerArguments, start
from flux_broker.system.supervisor import LocalInstance
from flux_cmd.framework.cli import Options
from flux_common.formats.hostlist import Hostlist
from flux_common.formats.units import parse_fsd

_MAX_SIZE = 1 << 20


class BrokerOptions(Options):
    settings: Annotated[
        list[str] | None, Option("-S", "--setattr", metavar="NAME=VALUE", help="Set an attribute.")
    ] = None
    config_path: Annotated[
        str | None,
        Option(
            "-c", "--config-path", metavar="PATH", help="Read a TOML file, or a folder of them."
        ),
    ] = None
    conf: Annotated[
        list[str] | None,
        Option("--conf", metavar="VALUE", help="Add configuration: KEY=VALUE, text, or a file."),
    ] = None
    verbose: Annotated[
        str | None,
        Option("-v", "--verbose", metavar="[LEVEL]", help="Print each broker's rank and address."),
    ] = None


class TestOptions(Options):
    size: Annotated[
        int | None,
        Option(
            "-s", "--test-size", min=1, max=_MAX_SIZE, metavar="N", help="Start N brokers here."
        ),
    ] = None
    hosts: Annotated[
        str | None, Option("--test-hosts", metavar="HOSTLIST", help="Their host names, by rank.")
    ] = None
    start_mode: Annotated[
        Literal["all", "leader"], Option("--test-start-mode", help="Which brokers are started.")
    ] = "all"
    exit_mode: Annotated[
        Literal["leader", "any"],
        Option("--test-exit-mode", help="Whose exit ends the instance, and gives its exit code."),
    ] = "leader"
    exit_timeout: Annotated[
        str, Option("--test-exit-timeout", metavar="FSD", help="How long the rest may outlive it.")
    ] = "20s"
    test_rundir: Annotated[
        str | None, Option("--test-rundir", metavar="DIR", help="As --rundir, but DIR must exist.")
    ] = None
    cleanup: Annotated[
        bool, Option("--test-rundir-cleanup", help="Remove that directory at the end.")
    ] = False
    clique: Annotated[
        Literal["single", "per-broker", "none"],
        Option("--test-pmi-clique", help="Unless single, brokers talk as if on different hosts."),
    ] = "single"


def main(
    options: BrokerOptions,
    test: TestOptions,
    command: Annotated[list[str] | None, Argument(metavar="[COMMAND...]")] = None,
    broker_options: Annotated[
        list[str] | None,
        Option("-o", "--broker-opts", metavar="OPTIONS", help="-S, -c and --conf, between commas."),
    ] = None,
    rundir: Annotated[
        str | None, Option("--rundir", metavar="DIR", help="Keep the sockets in DIR.")
    ] = None,
    noexec: Annotated[bool, Option("-X", "--noexec", help="Only check the options.")] = False,
) -> int:
    """Start a Flux instance, and run a command or a shell in it.

    The instance ends when the command does, and exits with its code. The copies that a launcher
    such as srun --mpi=pmi2 or mpirun starts become the brokers of one instance.

    Example: flux start -s4 flux run -N4 hostname
    """
    if not test.size and (stray := [name for name in test.given if name.startswith("--test-")]):
        raise ValueError(f"{stray[0]} needs --test-size")
    arguments = BrokerArguments(
        command=command or [],
        settings=options.settings or [],
        config_path=options.config_path,
        conf=options.conf or [],
        verbose=options.verbose not in (None, "0"),
        check_only=noexec,
    )
    for text in broker_options or []:
        _add_broker_options(arguments, text)
    if rundir is not None:
        arguments.settings.append(f"rundir={rundir}")
    if test.cleanup:
        arguments.settings.append("rundir-cleanup=1")
    if test.clique != "single":
        arguments.settings.append("tbon.prefertcp=1")
    if test.size:
        arguments.local = LocalInstance(
            size=test.size,
            hosts=None if test.hosts is None else list(Hostlist(test.hosts)),
            only_leader_starts=test.start_mode == "leader",
            any_exit_ends=test.exit_mode == "any",
            exit_seconds=parse_fsd(test.exit_timeout),
            existing_rundir=test.test_rundir,
        )
    return start(arguments)


def _add_broker_options(arguments: BrokerArguments, comma_separated: str) -> None:
    words = (word for word in comma_separated.split(",") if word)
    for word in words:
        name, _, value = word.partition("=") if word.startswith("--") else (word[:2], "", word[2:])
        if name in ("-v", "--verbose"):
            arguments.verbose = value != "0"
        elif name in ("-S", "--setattr"):
            arguments.settings.append(value or next(words, ""))
        elif name in ("-c", "--config-path"):
            arguments.config_path = value or next(words, "")
        elif name == "--conf":
            arguments.conf.append(value or next(words, ""))
        else:
            raise ValueError(f"the broker option {word} is not supported")
