"""What a launch's tasks are doing, as /proc tells it. Reading that is blocking work.

A node's state is ``{step, tasks}``, and ``error`` if the tasks could not be looked at.
``step`` is None, or what holds the launch up and its path.
A task is ``{rank, pid, status, silent, in_barrier, processes}``: its wait status once it has
exited, and the seconds since its last output, which the launch adds. Its processes, itself first,
are ``{pid, name, state, blocked_in, path, cputime, memory}``.
"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil

_MAX_PROCESSES = 16
_MAX_PATH = 4096
# The numbers of the system calls whose first argument is a descriptor (read, write, their p and v
# forms, close, fstat, fsync, fdatasync, flock, fcntl, getdents64), and of those whose second is a
# path (openat, fstatat, statx).
_CALLS = {
    "x86_64": ({0, 1, 17, 18, 19, 20, 3, 5, 74, 75, 73, 72, 217}, {257, 262, 332}),
    "aarch64": ({63, 64, 67, 68, 65, 66, 57, 80, 82, 83, 32, 25, 61}, {56, 79, 291}),
}
_ON_DESCRIPTOR, _ON_PATH = _CALLS.get(os.uname().machine, (set(), set()))


def describe_tasks(tasks: Iterable[tuple[int, int, int | None, bool]]) -> list[Any]:
    """Takes each task's rank, pid, wait status and whether it is in a barrier."""
    children: dict[int, list[int]] = {}
    groups: dict[int, list[int]] = {}
    for pid in psutil.pids():
        # The fields after the name, which may itself hold spaces and brackets.
        if fields := _read(pid, "stat").rpartition(")")[2].split():
            children.setdefault(int(fields[1]), []).append(pid)
            groups.setdefault(int(fields[2]), []).append(pid)
    described = []
    for rank, leader, status, in_barrier in tasks:
        family = [leader] if status is None else []
        for pid in family:
            family += children.get(pid, ())
        pids = list(dict.fromkeys(family + groups.get(leader, [])))[:_MAX_PROCESSES]
        described.append(
            {
                "rank": rank,
                "pid": leader,
                "status": status,
                "in_barrier": in_barrier,
                "processes": [found for pid in pids if (found := _describe_process(pid))],
            }
        )
    return described


def _describe_process(pid: int) -> dict[str, Any] | None:
    try:
        process = psutil.Process(pid)
        state, cputime = process.status(), sum(process.cpu_times()[:4])
        memory = process.memory_info().rss
    except (psutil.Error, OSError):
        return None
    blocked = state != psutil.STATUS_RUNNING
    return {
        "pid": pid,
        "name": _read(pid, "comm"),
        "state": state,
        "blocked_in": _read(pid, "wchan").removeprefix("0") if blocked else "",
        "path": _path_in_use(pid) if blocked else "",
        "cputime": cputime,
        "memory": memory,
    }


def _path_in_use(pid: int) -> str:
    """The file that a process's present system call is about."""
    try:
        number, first, second = (int(word, 0) for word in _read(pid, "syscall").split()[:3])
        if number in _ON_DESCRIPTOR:
            return os.readlink(f"/proc/{pid}/fd/{first}")
        if number in _ON_PATH:
            with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
                return os.fsdecode(os.pread(memory.fileno(), _MAX_PATH, second).partition(b"\0")[0])
    except (OSError, ValueError, OverflowError):
        pass  # It is in no call, or we may not trace it.
    return ""


def _read(pid: int, name: str) -> str:
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace").strip()
    except OSError:
        return ""
