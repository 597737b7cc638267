from typing import Literal

from flux_broker.start import BrokerArguments, start
from flux_broker.system.supervisor import LocalInstance
from flux_common.formats.hostlist import MAX_HOSTS, Hostlist
from flux_common.formats.units import parse_fsd
from flux_common.options import Options, argument, option


class BrokerOptions(Options):
    settings: list[str] | None = option("-S --setattr=NAME=VALUE", "Set an attribute.")
    config_path: str | None = option(
        "-c --config-path=PATH", "Read a TOML file, or a folder of them."
    )
    conf: list[str] | None = option(
        "--conf=VALUE", "Add configuration: KEY=VALUE, text, or a file."
    )
    verbose: str | None = option("-v --verbose=[LEVEL]", "Print each broker's rank and address.")


class TestOptions(Options):
    size: int | None = option("-s --test-size=N", "Start N brokers here.", min=1, max=MAX_HOSTS)
    hosts: str | None = option("--test-hosts=HOSTLIST", "Their host names, by rank.")
    start_mode: Literal["all", "leader"] = option(
        "--test-start-mode=MODE", "Which brokers are started.", "all"
    )
    exit_mode: Literal["leader", "any"] = option(
        "--test-exit-mode=MODE", "Whose exit ends the instance, and gives its exit code.", "leader"
    )
    exit_timeout: str = option(
        "--test-exit-timeout=FSD", "How long the rest may outlive it.", "20s"
    )
    test_rundir: str | None = option("--test-rundir=DIR", "As --rundir, but DIR must exist.")
    cleanup: bool = option("--test-rundir-cleanup", "Remove that directory at the end.")
    clique: Literal["single", "per-broker", "none"] = option(
        "--test-pmi-clique=MODE", "Unless single, brokers talk as if on different hosts.", "single"
    )


def main(
    options: BrokerOptions,
    test: TestOptions,
    command: list[str] | None = argument("[COMMAND...]", None),
    broker_options: list[str] | None = option(
        "-o --broker-opts=OPTIONS", "-S, -c and --conf, between commas."
    ),
    rundir: str | None = option("--rundir=DIR", "Keep the sockets in DIR."),
    noexec: bool = option("-X --noexec", "Only check the options."),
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
