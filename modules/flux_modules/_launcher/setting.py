"""What a job's tasks find around them on one node: variables, templates, CPUs."""

import os
import re

from flux import _bits
from flux._jobs import fluid
from flux._jobs.stored import dothex
from flux_modules._launcher.node import Entries, Node, entry
from flux_modules._launcher.protocol import Launch

PMI_DESCRIPTOR = 3

_TAG = re.compile(r"\{\{([\w.]+)\}\}")
_PMI_VARIABLES = ("PMI_FD", "PMI_RANK", "PMI_SIZE")


class Setting:
    def __init__(self, node: Node, launch: Launch) -> None:
        self._node = node
        self._launch = launch
        self._base = node.environments[launch.environment]
        self.job_name = self.tmpdir = ""
        if launch.jobid is not None:
            self.job_name = fluid.f58(launch.jobid, node.ascii_ids)
            self.tmpdir = f"{node.attrs['rundir']}/jobtmp-{node.attrs['rank']}-{self.job_name}"

    def environment(self, local_id: int) -> Entries:
        launch, attrs = self._launch, self._node.attrs
        variables: dict[str, object] = {**launch.overrides, "FLUX_URI": attrs["local-uri"]}
        if launch.jobid is not None:
            rank = launch.task_ranks[local_id]
            pmi = (PMI_DESCRIPTOR, rank, launch.ntasks) if launch.program.pmi else (None,) * 3
            variables |= {
                "FLUX_JOB_ID": self.job_name,
                "FLUX_JOB_ID_PATH": f"{attrs['jobid-path'].rstrip('/')}/{self.job_name}",
                "FLUX_JOB_SIZE": launch.ntasks,
                "FLUX_JOB_NNODES": launch.nnodes,
                "FLUX_JOB_TMPDIR": self.tmpdir,
                "FLUX_KVS_NAMESPACE": f"job-{launch.jobid}",
                "FLUX_TASK_RANK": rank,
                "FLUX_TASK_LOCAL_ID": local_id,
                "FLUX_ENCLOSING_ID": attrs.get("jobid"),
            }
            variables.update(zip(_PMI_VARIABLES, pmi, strict=True))
            for name, template in launch.program.env_templates:
                variables[name] = self.render(template, local_id)
        entries = dict(self._base)
        for name, value in variables.items():
            if value is None:
                entries.pop(name, None)
            else:
                entries[name] = entry(name, value)
        return entries

    def cpus(self, local_id: int) -> list[int]:
        launch, real = self._launch, self._node.cores
        # An inventory may claim cores that are not there, for oversubscription or for tests.
        cores = [cpus for core, cpus in enumerate(real) if launch.cores >> core & 1]
        if launch.program.cpu_affinity == "off" or not cores:
            return self._node.all_cpus
        if launch.program.cpu_affinity == "per-task":
            cores = _part(cores, local_id, len(launch.task_ranks))
        return [cpu for core in cores for cpu in core]

    def render(self, template: str, local_id: int) -> str:
        """Fill in a template. Unknown tags stay as they are."""
        if "{{" not in template or self._launch.jobid is None:
            return template
        tags = self._tags(self._launch.jobid, local_id)
        return _TAG.sub(lambda match: str(tags.get(match[1], match[0])), template)

    def _tags(self, jobid: int, local_id: int) -> dict[str, object]:
        launch = self._launch
        ids = {
            "": self.job_name,
            ".f58": self.job_name,
            ".f58plain": fluid.f58(jobid, True),
            ".dec": jobid,
            ".hex": hex(jobid),
            ".dothex": dothex(jobid),
        }
        return {
            **{tag + form: value for tag in ("id", "jobid") for form, value in ids.items()},
            **dict.fromkeys(("size", "ntasks"), launch.ntasks),
            **dict.fromkeys(("taskid", "task.id", "task.rank"), launch.task_ranks[local_id]),
            **dict.fromkeys(("task.index", "task.localid"), local_id),
            "name": launch.program.name,
            "nnodes": launch.nnodes,
            "tmpdir": self.tmpdir,
            "node.id": launch.node,
            "node.name": self._node.attrs["hostname"],
            "node.broker_rank": self._node.attrs["rank"],
            "node.cores": _bits.to_idset(launch.cores),
            "node.gpus": _bits.to_idset(launch.gpus),
            "node.ncores": launch.cores.bit_count(),
            "node.ntasks": len(launch.task_ranks),
        }

    def search_path(self, environment: Entries) -> bytes:
        return environment.get("PATH", b"PATH=" + os.defpath.encode()).removeprefix(b"PATH=")


def _part(items: list[list[int]], index: int, parts: int) -> list[list[int]]:
    start = index * len(items) // parts
    return items[start : max(start + 1, (index + 1) * len(items) // parts)]
