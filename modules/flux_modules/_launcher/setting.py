"""What a job's tasks find around them on one node: variables, templates, CPUs and GPUs."""

import os
import re

from flux import _bits
from flux._jobs import fluid
from flux._jobs.binding import Binding
from flux._jobs.stored import job_key
from flux_modules._launcher.environment import Environment
from flux_modules._launcher.node import Node
from flux_modules._launcher.protocol import Launch
from flux_modules._launcher.spawn import PMI_DESCRIPTOR

_TAG = re.compile(r"\{\{([\w.]+)\}\}")
_NO_PMI = dict.fromkeys(("PMI_FD", "PMI_RANK", "PMI_SIZE", "FLUX_PMI_LIBRARY_PATH"))


class Setting:
    job_name = tmpdir = ""

    def __init__(self, node: Node, launch: Launch) -> None:
        self._node = node
        self._launch = launch
        self._base = node.environments[launch.environment]
        if launch.jobid is not None:
            self.job_name = fluid.f58(launch.jobid, node.ascii_ids)
            self.tmpdir = f"{node.attrs['rundir']}/jobtmp-{node.attrs['rank']}-{self.job_name}"
            if launch.attempt:
                # An earlier attempt that is stuck still has its own.
                self.tmpdir += f".{launch.attempt}"

    def environment(self, local_id: int) -> Environment:
        launch, attrs = self._launch, self._node.attrs
        if launch.jobid is None:
            return self._base.updated({**launch.overrides, "FLUX_URI": attrs["local-uri"]})
        program, rank = launch.program, launch.task_ranks[local_id]
        variables: dict[str, object] = {
            **launch.overrides,
            "FLUX_URI": attrs["local-uri"],
            "FLUX_JOB_ID": self.job_name,
            "FLUX_JOB_ID_PATH": f"{attrs['jobid-path'].rstrip('/')}/{self.job_name}",
            "FLUX_JOB_SIZE": launch.ntasks,
            "FLUX_JOB_NNODES": launch.nnodes,
            "FLUX_JOB_TMPDIR": self.tmpdir,
            "FLUX_JOB_ATTEMPT": launch.attempt,
            "FLUX_KVS_NAMESPACE": f"job-{launch.jobid}",
            "FLUX_TASK_RANK": rank,
            "FLUX_TASK_LOCAL_ID": local_id,
            "FLUX_ENCLOSING_ID": attrs.get("jobid"),
            "PMI_FD": PMI_DESCRIPTOR,
            "PMI_RANK": rank,
            "PMI_SIZE": launch.ntasks,
            "FLUX_PMI_LIBRARY_PATH": self._node.pmi_library.path,
            # Or else the shared memory of two Open MPI jobs on a node has the same name.
            "OMPI_MCA_btl_vader_backing_directory": self.tmpdir,
        }
        if not program.pmi:
            variables |= _NO_PMI
        if program.gpus.mode != "off":
            self._show_gpus(variables, local_id)
        for name, template in program.env_templates:
            variables[name] = self.render(template, local_id)
        return self._base.updated(variables)

    def cpus(self, local_id: int) -> list[int]:
        binding = self._launch.program.cpus
        if binding.mode == "off":
            return self._node.all_cpus
        chosen = self._share(binding, self._launch.cores, local_id)
        return _bits.members(chosen) if binding.mode == "map" else self._node.cpus_of(chosen)

    def _show_gpus(self, variables: dict[str, object], local_id: int) -> None:
        gpus, names = self._node.gpus, []
        if chosen := self._share(self._launch.program.gpus, self._launch.gpus, local_id):
            # GPUs that are declared, not discovered, still have the names that our parent gave us.
            given = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
            known = gpus.names or [name for name in given if name not in ("", "-1")]
            names = [known[n] if n < len(known) else str(n) for n in _bits.members(chosen)]
        if gpus.amd:
            variables["ROCR_VISIBLE_DEVICES"] = ",".join(names) or "-1"
            variables["HIP_VISIBLE_DEVICES"] = None
            # HIP reads CUDA's variable too, as positions among what ROCR shows.
            names = [str(position) for position in range(len(names))]
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(names) or "-1"
        variables["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"

    def _share(self, binding: Binding, bits: int, local_id: int) -> int:
        """A task's part of the job's cores or GPUs. Tasks that outnumber them share evenly."""
        if binding.mode == "on":
            return bits
        if binding.mode == "map":
            return binding.sets[local_id % len(binding.sets)]
        items, parts = _bits.members(bits), len(self._launch.task_ranks)
        start = local_id * len(items) // parts
        end = max(start + 1, (local_id + 1) * len(items) // parts)
        return sum(1 << item for item in items[start:end])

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
            ".dothex": fluid.dothex(jobid),
            ".kvs": job_key(jobid),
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
