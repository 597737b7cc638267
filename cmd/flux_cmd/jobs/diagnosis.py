"""What a running job is doing on its nodes, in words, for ``flux job why``."""

import errno
from collections.abc import Iterator
from typing import Any

from flux.core.handle import Flux
from flux_cmd.display.terminal import printable
from flux_common.formats.exit_status import exit_code
from flux_common.formats.units import fsd

_HEADINGS = ("TASK", "HOST", "PID", "COMMAND", "STATE", "CPU", "MEMORY", "OUTPUT", "BLOCKED IN")


def describe_running(handle: Flux, jobid: int) -> str:
    """A table of the job's processes, after a line for each node where something else holds it."""
    try:
        nodes = handle.rpc("job-exec.inspect", {"id": int(jobid)}, 0).get()["nodes"]
    except OSError as error:
        if error.errno != errno.ENOENT:
            raise
        return "It has no processes: it is simulated, or is just starting or ending."
    lines = [
        f"{node['host']} (rank {node['rank']}): {problem}"
        for node in nodes
        for problem in _problems(node)
    ]
    tasks = [(task, node["host"]) for node in nodes for task in node.get("tasks", ())]
    tasks.sort(key=lambda pair: pair[0]["rank"])
    if rows := [row for task, host in tasks for row in _rows(task, host)]:
        widths = [max(map(len, column)) for column in zip(_HEADINGS, *rows, strict=True)]
        lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (_HEADINGS, *rows)]
    return "\n".join(map(printable, lines))


def _problems(node: dict[str, Any]) -> Iterator[str]:
    if "tasks" not in node:
        yield "the node does not answer"
    if step := node.get("step"):
        yield " ".join(step).rstrip()
    if error := node.get("error"):
        yield f"cannot look at its processes: {error}"


def _rows(task: dict[str, Any], host: str) -> Iterator[tuple[str, ...]]:
    rank, output = str(task["rank"]), f"{fsd(task['silent'])} ago" if task["silent"] else "never"
    if task["status"] is not None:
        state = f"exited {exit_code(task['status'])}"
        yield rank, host, str(task["pid"]), "-", state, "-", "-", output, "-"
    for process in task["processes"]:
        leads = process["pid"] == task["pid"]
        blocked = f"{process['blocked_in']} {process['path']}".strip()
        yield (
            *(rank, host, str(process["pid"]), ("" if leads else "+ ") + process["name"]),
            *(process["state"], fsd(process["cputime"]), f"{process['memory'] / (1 << 20):.1f}M"),
            output if leads else "",
            "a PMI barrier, for other tasks" if leads and task["in_barrier"] else blocked or "-",
        )
