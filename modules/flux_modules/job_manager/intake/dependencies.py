"""Holds jobs in DEPEND until what they wait for has come about, or never can.

A job that another depends on is its *parent*, and the other is a *child*. A job's unmet
dependencies follow from its eventlog. They are taken up here once the job is committed, in the
same way for a new job as after a restart. An event of a parent costs one step for each of its
children, so chains and fan-ins take linear time.
"""

import asyncio
import errno
from collections import OrderedDict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from flux_common import constants
from flux_common.errors import invalid
from flux_common.formats import fluid
from flux_common.formats.jobspec.dependencies import BEGIN_TIME, SINGLETON, Dependency
from flux_common.formats.jobspec.spec import Spec
from flux_common.module import Module
from flux_common.protocol.job_records import Fate, GetFate
from flux_modules.job_manager.job import DEPEND, INACTIVE, Job
from flux_modules.job_manager.ledger import Batch
from flux_modules.job_manager.lifecycle import Lifecycle

_LOOKUP_RETRY_SECONDS = 1.0
_DECIDING_EVENTS = {"start", "clean"}


def _fate_so_far(parent: Job) -> Fate:
    return Fate(parent.started, parent.result, bool(parent.fatal_exception))


def _obstacle(scheme: str, fate: Fate) -> str | None:
    """Why a dependency on a parent with this fate can never be met, or None if it is met."""
    succeeded = fate.result == constants.FLUX_JOB_RESULT_COMPLETED
    if scheme != "afterany" and not fate.started:
        return "never started"
    if scheme == "afterok" and not succeeded:
        return "was canceled" if fate.result == constants.FLUX_JOB_RESULT_CANCELED else "failed"
    if scheme == "afternotok" and succeeded:
        return "succeeded"
    if scheme == "afterexcept" and not fate.had_exception:
        return "ended without an exception"
    return None


@dataclass(slots=True)
class _Namesakes:
    """The active jobs of one name: the singletons that are ``held`` back, and the others."""

    free: set[int] = field(default_factory=set)
    held: "OrderedDict[Job, None]" = field(default_factory=OrderedDict)


class Dependencies:
    def __init__(self, module: Module, jobs: Lifecycle) -> None:
        self._module = module
        self._jobs = jobs
        self._children: dict[int, dict[tuple[Job, Dependency], None]] = {}
        self._timers: dict[Job, list[asyncio.TimerHandle]] = {}
        #: Built when the first singleton comes, so that other instances never pay for it.
        self._by_name: dict[str, _Namesakes] | None = None
        jobs.ledger.listeners.append(self._on_commit)
        for job in () if jobs.recovering else sorted(jobs.active.values(), key=lambda job: job.id):
            self._take_up(job)

    async def refusals(self, specs: list[Spec]) -> list[OSError | None]:
        """For each, the error if it names a job that is unknown, or has ended the wrong way."""
        parents = (d.parent for spec in specs for d in spec.dependencies if d.parent is not None)
        ended = [parent for parent in dict.fromkeys(parents) if parent not in self._jobs.active]
        lookups = (self._module.rpc("kvs.jobs-fate", GetFate(parent)) for parent in ended)
        found = dict(
            zip(ended, await asyncio.gather(*lookups, return_exceptions=True), strict=True)
        )
        return [_refusal(spec, found) for spec in specs]

    def _on_commit(self, batch: Batch) -> None:
        for job, entry in batch.items():
            if not (entry.events and (job.unmet or self._children or self._by_name is not None)):
                continue
            is_new = entry.events[0][1] == "submit"
            if self._by_name is not None and (is_new or job.stored_state == INACTIVE):
                self._count_namesake(job)
            if job.id in self._children and not _DECIDING_EVENTS.isdisjoint(entry.names):
                self._tell_children(job.id, _fate_so_far(job))
            if job.unmet and job.stored_state == INACTIVE:
                self._drop(job)
            elif job.unmet and is_new:
                self._take_up(job)

    def _take_up(self, job: Job) -> None:
        try:
            self._await_dependencies(job)
        except Exception as error:
            self._jobs.fail_alone(job, error)

    def _await_dependencies(self, job: Job) -> None:
        for dependency in job.spec.dependencies:
            if job.state != DEPEND or dependency.description not in (job.unmet or ()):
                continue
            if dependency.parent is not None:
                self._follow(job, dependency, dependency.parent)
            elif dependency.scheme == BEGIN_TIME:
                left = dependency.time - self._module.now()
                timer = self._module.after(left, partial(self._meet, job, dependency.description))
                self._timers.setdefault(job, []).append(timer)
            else:
                self._namesakes(job).held[job] = None
                self._release_singleton(job)

    def _drop(self, job: Job) -> None:
        for timer in self._timers.pop(job, ()):
            timer.cancel()
        for dependency in job.spec.dependencies:
            if dependency.parent in self._children:
                self._children[dependency.parent].pop((job, dependency), None)

    def _meet(self, job: Job, description: str) -> None:
        if job.state == DEPEND:
            self._jobs.post(job, "dependency-remove", {"description": description})
        if not job.unmet:
            self._timers.pop(job, None)

    # Other jobs

    def _follow(self, job: Job, dependency: Dependency, parent_id: int) -> None:
        if parent := self._jobs.active.get(parent_id):
            if not self._judge(job, dependency, _fate_so_far(parent)):
                self._children.setdefault(parent_id, {})[job, dependency] = None
            return

        def found(fate: Fate) -> None:
            self._judge(job, dependency, fate)

        def not_found(error: OSError) -> None:
            if error.errno == errno.ENOENT:
                self._give_up(job, dependency, "was purged", False)
            elif job.state == DEPEND:
                again = partial(self._follow, job, dependency, parent_id)
                self._module.after(_LOOKUP_RETRY_SECONDS, again)

        self._module.call("kvs.jobs-fate", GetFate(parent_id), found, not_found)

    def _tell_children(self, parent_id: int, fate: Fate) -> None:
        waiting = self._children.pop(parent_id)
        if left := {pair: None for pair in waiting if not self._judge(*pair, fate)}:
            self._children[parent_id] = left

    def _judge(self, job: Job, dependency: Dependency, fate: Fate) -> bool:
        """Returns whether the matter is settled."""
        if not (fate.result or (fate.started and dependency.scheme in ("after", "afterstart"))):
            return False
        try:
            if obstacle := _obstacle(dependency.scheme, fate):
                canceled = fate.result == constants.FLUX_JOB_RESULT_CANCELED
                self._give_up(job, dependency, obstacle, canceled)
            else:
                self._meet(job, dependency.description)
        except Exception as error:
            self._jobs.fail_alone(job, error)
        return True

    def _give_up(self, job: Job, dependency: Dependency, obstacle: str, canceled: bool) -> None:
        """The child of a canceled parent counts as canceled too, since nothing has failed."""
        if job.state == DEPEND:
            note = f"dependency {dependency.description} can never be satisfied"
            more = {"canceled": True} if canceled else {}
            self._jobs.raise_exception(job, "dependency", f"{note}: that job {obstacle}", **more)

    # Singletons

    def _namesakes(self, job: Job) -> _Namesakes:
        if self._by_name is None:
            self._by_name = {}
            for other in self._jobs.active.values():
                if SINGLETON not in (other.unmet or ()):
                    self._namesakes(other).free.add(other.id)
        return self._by_name.setdefault(job.spec.program.name, _Namesakes())

    def _count_namesake(self, job: Job) -> None:
        namesakes = self._namesakes(job)
        if job.stored_state == INACTIVE:
            namesakes.free.discard(job.id)
            namesakes.held.pop(job, None)
            self._release_singleton(job)
        elif SINGLETON not in (job.unmet or ()):
            namesakes.free.add(job.id)

    def _release_singleton(self, namesake: Job) -> None:
        namesakes = self._namesakes(namesake)
        if namesakes.held and not namesakes.free:
            first, _ = namesakes.held.popitem(last=False)
            namesakes.free.add(first.id)
            self._meet(first, SINGLETON)
        if self._by_name and not namesakes.free:
            del self._by_name[namesake.spec.program.name]


def _refusal(spec: Spec, ended: dict[int, Any]) -> OSError | None:
    for dependency in spec.dependencies:
        if dependency.parent not in ended:
            continue
        found = ended[dependency.parent]
        if isinstance(found, OSError) and found.errno != errno.ENOENT:
            return found
        known = isinstance(found, Fate)
        obstacle = _obstacle(dependency.scheme, found) if known else "is not known"
        if obstacle:
            parent = fluid.f58(dependency.parent, False)
            return invalid(f"dependency: {dependency.scheme}: job {parent} {obstacle}")
    return None
