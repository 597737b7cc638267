import os
from contextlib import suppress
from typing import Annotated, Literal

from typer import Argument, Option

from flux_broker.boot import parallel_launchers
from flux_broker.overlay.topology import Topology
from flux_broker.system.process import Launch, run_broker
from flux_broker.system.supervisor import LocalInstance, run_instance
from flux_cmd.framework.cli import Options
from flux_cmd.instance.starting import BrokerOptions, find_other_copies, prepare
from flux_common.formats.hostlist import Hostlist
from flux_common.formats.units import parse_fsd

_MAX_SIZE = 1 << 20
# Each takes some megabytes, so a slip of the finger could take a login node down.
_MAX_PROCESSES = 4096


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
    for text in broker_options or []:
        options.add(text)
    try:
        launch = prepare(options, command or [], _implied_attributes(test, rundir))
        plan = _plan(test, test.size, launch) if test.size else None
    except (OSError, ValueError):
        # A file may be missing on this host alone.
        with suppress(OSError):
            if not noexec and (others := parallel_launchers.find()):
                parallel_launchers.call_off(others)
        raise
    if noexec:
        return 0
    exchange = find_other_copies(launch)
    if plan and not exchange:
        return run_instance(launch, plan)
    if plan and exchange:
        if plan.size != exchange.size:
            raise ValueError(
                f"--test-size is {plan.size}, but the launcher started {exchange.size} copies: "
                "make them equal, or leave --test-size out"
            )
        if plan.hosts:
            launch.attrs["hostname"] = plan.hosts[exchange.rank]
    return run_broker(launch, exchange)


def _implied_attributes(test: TestOptions, rundir: str | None) -> dict[str, str]:
    if test.test_rundir and not os.path.isdir(test.test_rundir):
        raise ValueError(f"--test-rundir: {test.test_rundir} is not a directory")
    implied = {
        "rundir": rundir if test.test_rundir is None else test.test_rundir,
        "rundir-cleanup": "1" if test.cleanup else None,
        "tbon.prefertcp": None if test.clique == "single" else "1",
    }
    return {name: value for name, value in implied.items() if value is not None}


def _plan(test: TestOptions, size: int, launch: Launch) -> LocalInstance:
    """Checks here, once, what every broker would otherwise complain of."""
    table, topology = launch.table, launch.attrs["tbon.topo"]
    hosts = list(Hostlist(test.hosts or ""))
    if test.hosts is not None and len(hosts) != size:
        raise ValueError(f"--test-size is {size}, but --test-hosts names {len(hosts)}")
    if table and (len(table.hosts) or 1) != size:
        raise ValueError(f"--test-size is {size}, but bootstrap.hosts names {len(table.hosts)}")
    if table and table.hosts:
        if hosts not in ([], table.hosts):
            raise ValueError(f"--test-hosts is not bootstrap.hosts, {Hostlist(table.hosts)}")
        hosts = table.hosts
        table.check(topology)
    else:
        Topology.parse(topology, 1)
    only_leader = test.start_mode == "leader"
    if only_leader and size > 1 and not table:
        raise ValueError(
            "--test-start-mode=leader needs a [bootstrap] table for the rest to join by"
        )
    if size > _MAX_PROCESSES and not only_leader:
        raise ValueError(
            f"--test-size is {size}, but one host runs at most {_MAX_PROCESSES} brokers"
        )
    if (quorum := int(launch.attrs.get("broker.quorum", size))) > size:
        raise ValueError(f"broker.quorum={quorum} is more than the size, {size}")
    seconds = parse_fsd(test.exit_timeout)
    return LocalInstance(size, hosts, only_leader, test.exit_mode == "any", seconds)
