import errno
from typing import Annotated

from typer import Argument, Option

import flux
from flux.job import JobID
from flux.job.list import job_list_id
from flux_cmd.jobs.records import EXEC_LOG, deadline_after, read_events
from flux_common.formats.idset import IDset


def main(
    jobid: Annotated[str, Argument(metavar="JOBID")],
    delimiter: Annotated[
        str, Option("-d", "--delimiter", metavar="TEXT", help="What goes between them; \\n too.")
    ] = ",",
    ranks: Annotated[
        str, Option("-r", "--ranks", metavar="IDSET", help="Only these tasks.")
    ] = "all",
    timeout: Annotated[
        str | None, Option("-t", "--timeout", metavar="DURATION", help="Fail after this long.")
    ] = None,
) -> None:
    """Print HOST:PID for each task of a job, once they have all started.

    Example: flux job hostpids -r 0 $(flux job last)
    """
    wanted = None if ranks == "all" else IDset(ranks)
    handle, deadline = flux.Flux(), deadline_after(timeout)
    events = read_events(handle, jobid, EXEC_LOG, follow=True, deadline=deadline)
    try:
        any(event.name == "shell.start" for event in events)
    except TimeoutError:
        raise OSError(errno.ETIMEDOUT, "hostpids: timeout waiting for shell.start event") from None
    if job_list_id(handle, JobID(jobid)).get_jobinfo().state == "INACTIVE":
        raise OSError(errno.ENOENT, f"hostpids: job {jobid} is inactive")
    tasks = sorted(handle.rpc("job-exec.pids", {"id": int(JobID(jobid))}).get()["tasks"])
    pairs = (f"{host}:{pid}" for rank, host, pid in tasks if wanted is None or rank in wanted)
    print(("\n" if delimiter == "\\n" else delimiter).join(pairs))
