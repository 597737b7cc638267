import re
from typing import Annotated

from typer import Argument, Option

import flux
from flux.job import JobID
from flux.job.list import job_list_id
from flux_cmd.jobs.records import EXEC_LOG, read_events
from flux_common.formats import taskmap
from flux_common.formats.eventlog import compact_json
from flux_common.formats.hostlist import Hostlist
from flux_common.formats.idset import IDset

#: For each node, the ranks of its tasks.
_Layout = list[list[int]]
_FORMS = ("raw", "pmi", "multiline", "hosts")


def main(
    subject: Annotated[str, Argument(metavar="JOBID|TASKMAP")],
    taskids: Annotated[
        int | None, Option("--taskids", metavar="NODEID", help="Print the tasks of a node.")
    ] = None,
    ntasks: Annotated[
        int | None, Option("--ntasks", metavar="NODEID", help="Print how many tasks a node has.")
    ] = None,
    nodeid: Annotated[
        int | None, Option("--nodeid", metavar="TASKID", help="Print the node of a task.")
    ] = None,
    hostname: Annotated[
        int | None, Option("--hostname", metavar="TASKID", help="Print the host of a task.")
    ] = None,
    to: Annotated[
        str | None, Option("--to", metavar="FORM", help=f"Print it as {', '.join(_FORMS)}.")
    ] = None,
) -> None:
    """Show which tasks of a job are on which of its nodes (RFC 34), or convert a task map.

    Example: flux job taskmap --to=hosts $(flux job last)
    """
    if sum(option is not None for option in (taskids, ntasks, nodeid, hostname, to)) > 1:
        raise ValueError("only one of --taskids, --ntasks, --nodeid, --hostname, --to can be used")
    if to not in (None, *_FORMS):
        raise ValueError(f"--to is {to!r}, but must be one of {', '.join(_FORMS)}")
    layout, hosts = _of_job(subject) if _is_job(subject) else (_parse(subject), None)
    if hosts is None and (hostname is not None or to == "hosts"):
        raise ValueError("taskmap: host names are known only for a job id")
    node_of = {task: node for node, tasks in enumerate(layout) for task in tasks}
    if (node := ntasks if taskids is None else taskids) is not None:
        if not 0 <= node < len(layout):
            raise ValueError(f"No taskids for node {node}")
        print(len(layout[node]) if taskids is None else IDset(layout[node]))
    elif (task := hostname if nodeid is None else nodeid) is not None:
        if task not in node_of:
            raise ValueError(f"there is no task {task}")
        print(hosts[node_of[task]] if hosts and nodeid is None else node_of[task])
    elif to == "raw":
        print(";".join(str(IDset(tasks)) for tasks in layout))
    elif to == "multiline":
        print("\n".join(f"{task}: {node}" for task, node in sorted(node_of.items())))
    elif to == "hosts" and hosts:
        print("\n".join(f"{hosts[node]}: {IDset(tasks)}" for node, tasks in enumerate(layout)))
    elif to:
        print(taskmap.pmi_mapping(taskmap.blocks(layout)) if layout else "")
    else:
        print(compact_json(taskmap.blocks(layout)))


def _is_job(text: str) -> bool:
    """``0`` could be either, and is a raw task map: no job has that id."""
    return text != "0" and bool(re.fullmatch(r"[\w.]+", text))


def _of_job(jobid: str) -> tuple[_Layout, list[str]]:
    handle = flux.Flux()
    for event in read_events(handle, jobid, EXEC_LOG, follow=True):
        if event.name == "shell.start":
            nodelist = job_list_id(handle, JobID(jobid)).get_jobinfo().nodelist
            return taskmap.expand(event.context["taskmap"]["map"]), list(Hostlist(nodelist))
    raise ValueError("No taskmap found for job")


def _parse(text: str) -> _Layout:
    try:
        return taskmap.expand(taskmap.parse(text))
    except ValueError as error:
        raise ValueError(f"{text!r} is neither a job id nor a task map: {error}") from None
