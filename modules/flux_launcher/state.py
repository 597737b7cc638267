"""What all the launches on a node share."""

import json
from functools import lru_cache
from typing import TYPE_CHECKING

from flux_common.formats import bitset
from flux_common.host import hardware
from flux_common.protocol.launcher import (
    CREDIT_STEP,
    Report,
)
from flux_launcher.environment import BaseEnvironment
from flux_launcher.launch.deferred import Rush
from flux_launcher.system.limits import ResourceLimits
from flux_launcher.system.loop import Loop
from flux_launcher.system.pmi_library import PmiLibrary
from flux_launcher.system.processes import Children
from flux_launcher.system.tmpdirs import Tmpdirs
from flux_launcher.system.tripwires import Tripwires

if TYPE_CHECKING:
    from flux_launcher.launch.local_launch import Shell

# Output that has been reported but not yet stored: of all a node's jobs, or of all a job's nodes.
_SHARED_WINDOW = 8 << 20
_MAX_JOB_WINDOW = 2 << 20
_MIN_JOB_WINDOW = 2 * CREDIT_STEP


class Node:
    def __init__(self, attrs: dict[str, str], children: Children, loop: Loop) -> None:
        self.attrs = attrs
        self.children = children
        self.loop = loop
        self.limits = ResourceLimits()
        self.tmpdirs = Tmpdirs(attrs["rundir"])
        self.pmi_library = PmiLibrary(attrs["rundir"], loop, children, self._fail_job_of)
        self._cores = hardware.cores()
        self.all_cpus = [cpu for core in self._cores for cpu in core]
        self.cpus_of = lru_cache(maxsize=1024)(self._cpus_of)
        self.gpus = hardware.gpus()
        self.rush = Rush()
        self.tripwires = Tripwires()
        self.reports: list[Report] = []
        self.launches: dict[int, Shell] = {}
        self._environments: dict[int | None, BaseEnvironment | str] = {None: BaseEnvironment({})}

    def keep_environment(self, slot: int, text: str) -> None:
        self._environments[slot] = text

    def environment(self, slot: int | None) -> BaseEnvironment:
        """It is parsed on first use, so that a fault in it is that of a launch."""
        if isinstance(kept := self._environments[slot], str):
            kept = self._environments[slot] = BaseEnvironment(json.loads(kept))
        return kept

    def job_window(self, nnodes: int) -> int:
        share = _SHARED_WINDOW // max(len(self.launches), nnodes)
        return max(_MIN_JOB_WINDOW, min(_MAX_JOB_WINDOW, share))

    def _cpus_of(self, cores: int) -> list[int]:
        # An inventory may claim cores that are not there, for oversubscription or for tests.
        real = [core for core in bitset.members(cores) if core < len(self._cores)]
        if len(real) in (0, len(self._cores)):
            return self.all_cpus
        return [cpu for core in real for cpu in self._cores[core]]

    def _fail_job_of(self, family: set[int], note: str) -> None:
        for shell in self.launches.values():
            if any(task.pid in family for task in shell.tasks):
                shell.fail(note)
