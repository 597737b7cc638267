import errno
import os
import syslog
import time
from contextlib import suppress
from typing import Annotated

import psutil
from typer import Argument, Option

import flux
from flux.core._broker_search import of_process
from flux.uri import FluxURIResolver
from flux_cmd.display.terminal import remark
from flux_cmd.instance.broker_tree import is_served
from flux_common.constants import FLUX_RPC_STREAMING
from flux_common.host.contact import read_contact
from flux_common.protocol.log import Entry, format_entry

_POLL_SECONDS = 0.02


def main(
    target: Annotated[str | None, Argument(metavar="[TARGET]")] = None,
    background: Annotated[bool, Option("--background", help="Do not wait for the end.")] = False,
    keep_running: Annotated[
        bool, Option("--keep-running", help="End only the leader of a served instance.")
    ] = False,
    quiet: Annotated[bool, Option("--quiet", help="Show only warnings and errors.")] = False,
    verbose: Annotated[
        str | None, Option("-v", "--verbose", metavar="[LEVEL]", help="Show all that is logged.")
    ] = None,
    unasked: Annotated[
        bool,
        Option("-y", "--yes", "-n", "--no", "--skip-gc", help="There are no questions to answer."),
    ] = False,
) -> None:
    """End an instance in order, and wait until it has ended.

    Its initial program gets SIGHUP. TARGET is anything that flux uri takes; without it, the
    instance is the one that this runs in.

    The end of a served instance is that of its nodes and allocations too, and waiting jobs stay in
    its directory. With --keep-running, nodes and their jobs wait for the next flux serve.

    Example: flux shutdown $(flux job last)
    """
    level = syslog.LOG_WARNING if quiet else syslog.LOG_INFO
    if verbose not in (None, "0"):
        level = syslog.LOG_DEBUG
    handle = flux.Flux(str(FluxURIResolver().resolve(target)) if target else None)
    leader = _Leader(handle) if is_served(handle) else None
    if leader:
        handle = leader.handle
    elif keep_running:
        raise ValueError("--keep-running is only for an instance that 'flux serve' started")
    log = handle.rpc("log.dmesg", {"follow": True, "new": True}, 0, FLUX_RPC_STREAMING)
    request = {"keep_running": True} if keep_running else None
    ending = handle.rpc("broker.shutdown", request, 0, FLUX_RPC_STREAMING)
    ending.get()
    if background:
        return
    with suppress(OSError):
        for entry in (Entry(*fields) for batch in log._stream() for fields in batch["entries"]):
            if entry.level <= level:
                for line in format_entry(entry).splitlines():
                    remark(line)
    # The broker closes its clients' connections last of all.
    with suppress(ConnectionResetError):
        while True:
            handle.event_recv()
    if leader:
        leader.wait_for_exit()


class _Leader:
    """Rank 0 of a served instance. The directory cannot be served again before it has exited."""

    def __init__(self, handle: flux.Flux) -> None:
        attrs = handle.rpc("attr.list", None, 0).get()
        self._directory, self._host = attrs["statedir"], attrs["hostname"]
        self._uri, self._pid = attrs["local-uri"], int(attrs["broker.pid"])
        # A joined node may outlive the leader, so a connection to it would not show the end.
        self.handle = flux.Flux(f"dir:{self._directory}") if handle.get_rank() else handle
        self._process = None
        with suppress(OSError, psutil.Error):
            if self._host == os.uname().nodename and of_process(self._pid) == self._uri:
                self._process = psutil.Process(self._pid)

    def wait_for_exit(self) -> None:
        with suppress(psutil.NoSuchProcess):
            while self._process and self._is_alive(self._process):
                time.sleep(_POLL_SECONDS)
        if not self._process and self._is_in_contact_file():
            problem = f"lost the connection to the leader on {self._host} before it had ended"
            raise OSError(errno.ECONNRESET, f"{problem}: see the log in {self._directory}")

    @staticmethod
    def _is_alive(process: psutil.Process) -> bool:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    def _is_in_contact_file(self) -> bool:
        try:
            contact = read_contact(self._directory)
        except OSError:
            return False
        return (contact.host, contact.pid) == (self._host, self._pid)
