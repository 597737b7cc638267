import syslog
from contextlib import suppress

import flux
from flux.uri import FluxURIResolver
from flux_cmd.display.terminal import remark
from flux_common.constants import FLUX_RPC_STREAMING
from flux_common.options import argument, option
from flux_common.protocol.log import Entry, format_entry


def main(
    target: str | None = argument("[TARGET]", None),
    background: bool = option("--background", "Do not wait for the end."),
    quiet: bool = option("--quiet", "Show only warnings and errors."),
    verbose: str | None = option("-v --verbose=[LEVEL]", "Show all that is logged."),
    unasked: bool = option("-y --yes -n --no --skip-gc", "There are no questions to answer."),
) -> None:
    """End an instance in order, and wait until it has ended.

    Its initial program gets SIGHUP. TARGET is anything that flux uri takes; without it, the
    instance is the one that this runs in.

    Example: flux shutdown $(flux job last)
    """
    level = syslog.LOG_WARNING if quiet else syslog.LOG_INFO
    if verbose not in (None, "0"):
        level = syslog.LOG_DEBUG
    handle = flux.Flux(str(FluxURIResolver().resolve(target)) if target else None)
    log = handle.rpc("log.dmesg", {"follow": True, "new": True}, 0, FLUX_RPC_STREAMING)
    ending = handle.rpc("broker.shutdown", None, 0, FLUX_RPC_STREAMING)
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
