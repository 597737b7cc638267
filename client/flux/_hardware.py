"""The hardware that this process may use."""

import os
from pathlib import Path


def cores() -> list[list[int]]:
    """The hardware threads of each core in our affinity mask. Core numbers index this list."""
    threads_by_core: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        core = siblings.read_text() if siblings.exists() else str(cpu)
        threads_by_core.setdefault(core, []).append(cpu)
    return list(threads_by_core.values())
