from signal import strsignal

import flux
from flux_cmd.framework.values import parse_signal
from flux_cmd.jobs.control import Force, Signal, User, has_jobs, report_bulk


def main(signal: Signal = "SIGTERM", user: User = None, force: Force = False) -> None:
    """Send a signal, by default SIGTERM, to all running jobs.

    Example: flux job killall -f -s USR1
    """
    number, handle = parse_signal(signal), flux.Flux()
    count = 0
    if has_jobs(handle, user):
        request = {"signum": number, "dry_run": not force}
        count = handle.rpc("job-manager.killall", request).get()["count"]
    report_bulk(count, force, strsignal(number) or "Signaled")
