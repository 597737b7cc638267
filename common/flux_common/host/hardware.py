"""The hardware that this process may use, which inside an allocation is less than the node has.

Everything is read from /dev, /proc and /sys under ``root``. No vendor's library is loaded.
"""

import os
from collections.abc import Iterator, Mapping
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

_ROOT = Path("/")


class Gpus(NamedTuple):
    #: Whether ROCR_VISIBLE_DEVICES selects them, and not CUDA_VISIBLE_DEVICES.
    amd: bool
    #: What that variable calls each of them. GPU numbers index this list.
    names: list[str]


def cores(root: Path = _ROOT) -> list[list[int]]:
    """The hardware threads of each core in our affinity mask. Core numbers index this list."""
    threads_by_core: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = _read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        threads_by_core.setdefault(siblings or str(cpu), []).append(cpu)
    return list(threads_by_core.values())


def memory(root: Path = _ROOT) -> int:
    """The bytes of the node's memory, or the lowest limit of our control groups if less."""
    words = _read(root / "proc/meminfo").split()
    total = int(words[words.index("MemTotal:") + 1]) << 10
    return min([total, *(int(text) for text in _memory_limits(root) if text.isdecimal())])


def _memory_limits(root: Path) -> Iterator[str]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            if not controllers:
                yield _read(root / "sys/fs/cgroup" / level / "memory.max")
            elif "memory" in controllers.split(","):
                yield _read(root / "sys/fs/cgroup/memory" / level / "memory.limit_in_bytes")


def gpus(root: Path = _ROOT, environment: Mapping[str, str] = os.environ) -> Gpus:
    """The NVIDIA GPUs, or on a node with none the AMD ones."""
    if nvidia := sum(_usable(device) for device in root.glob("dev/nvidia[0-9]*")):
        return Gpus(False, _visible(environment.get("CUDA_VISIBLE_DEVICES"), nvidia))
    if not (amd := _count_amd(root)):
        return Gpus(False, [])
    names = _visible(environment.get("ROCR_VISIBLE_DEVICES"), amd)
    # HIP chooses among what ROCR shows. Slurm, though, gives all the variables the same value.
    inner = environment.get("HIP_VISIBLE_DEVICES", environment.get("CUDA_VISIBLE_DEVICES"))
    if inner != environment.get("ROCR_VISIBLE_DEVICES"):
        names = [names[int(n)] if n.isdecimal() else n for n in _visible(inner, len(names))]
    return Gpus(True, names)


def _count_amd(root: Path) -> int:
    count = 0
    for path in root.glob("sys/class/kfd/kfd/topology/nodes/*/properties"):
        words = _read(path).split()
        properties = dict(zip(words[::2], words[1::2], strict=False))
        # CPUs are nodes of this topology too, but have no SIMD units.
        if properties.get("simd_count", "0") != "0":
            count += _usable(root / f"dev/dri/renderD{properties.get('drm_render_minor')}")
    return count


def _visible(variable: str | None, count: int) -> list[str]:
    """The GPUs in a variable. As in the vendors' runtimes, a bad entry ends the list."""
    numbers = [str(number) for number in range(count)]
    entries = numbers if variable is None else [word.strip() for word in variable.split(",")]
    valid = takewhile(lambda name: name in numbers or name.startswith(("GPU-", "MIG-")), entries)
    return list(dict.fromkeys(valid))


def _usable(device: Path) -> bool:
    """Our control group may be denied a device, and runtimes then give that device no number."""
    return os.access(device, os.R_OK | os.W_OK)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
