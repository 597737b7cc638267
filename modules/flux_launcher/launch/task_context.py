"""What a job's tasks find around them on one node: variables, templates, CPUs and GPUs."""

import os
import re
from functools import lru_cache

from flux_common.formats import bitset, fluid
from flux_common.formats.jobspec.program import Binding
from flux_common.formats.jobspec.stored import job_key
from flux_common.host.hardware import Gpus
from flux_common.protocol.launcher import Launch
from flux_launcher.environment import Environment, Layer
from flux_launcher.state import Node
from flux_launcher.system.spawn import PMI_DESCRIPTOR

_TAG = re.compile(r"\{\{([\w.]+)\}\}")
_ID_PREFIX = re.compile(r"(?<![^/])[fƒ]")
_NO_PMI = dict.fromkeys(("PMI_FD", "PMI_RANK", "PMI_SIZE", "FLUX_PMI_LIBRARY_PATH"))


@lru_cache(maxsize=4)
def _respelt(ids: str, ascii_ids: bool) -> str:
    """An id, or a path of them."""
    return _ID_PREFIX.sub("f" if ascii_ids else "ƒ", ids)


@lru_cache(maxsize=64)
def _usual_variables(
    node: Node,
    nnodes: int,
    ntasks: int,
    rank: int,
    local_id: int,
    attempt: int | None,
    pmi: bool,
    gpus: int | None,
    ascii_ids: bool,
) -> Layer:
    """Those that are the same for job after job of a sweep."""
    variables: dict[str, object] = {
        "FLUX_URI": node.attrs["local-uri"],
        "FLUX_JOB_SIZE": ntasks,
        "FLUX_JOB_NNODES": nnodes,
        "FLUX_JOB_ATTEMPT": attempt,
        "FLUX_TASK_RANK": rank,
        "FLUX_TASK_LOCAL_ID": local_id,
        "FLUX_ENCLOSING_ID": _respelt(node.attrs.get("jobid", ""), ascii_ids) or None,
        "PMI_FD": PMI_DESCRIPTOR,
        "PMI_RANK": rank,
        "PMI_SIZE": ntasks,
        "FLUX_PMI_LIBRARY_PATH": node.pmi_library.path,
    }
    if not pmi:
        variables |= _NO_PMI
    if gpus is not None:
        variables |= _gpu_variables(node.gpus, gpus)
    return Layer(variables)


def _gpu_variables(gpus: Gpus, chosen: int) -> dict[str, str | None]:
    # GPUs that are declared, not discovered, still have the names that our parent gave us.
    given = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    known = gpus.names or [name for name in given if name not in ("", "-1")]
    names = [known[n] if n < len(known) else str(n) for n in bitset.members(chosen)]
    variables: dict[str, str | None] = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    if gpus.amd:
        variables["ROCR_VISIBLE_DEVICES"] = ",".join(names) or "-1"
        variables["HIP_VISIBLE_DEVICES"] = None
        # HIP reads CUDA's variable too, as positions among what ROCR shows.
        names = [str(position) for position in range(len(names))]
    return variables | {"CUDA_VISIBLE_DEVICES": ",".join(names) or "-1"}


class Setting:
    job_name = tmpdir = ""

    def __init__(self, node: Node, launch: Launch) -> None:
        self._node = node
        self._launch = launch
        self._base = node.environment(launch.environment)
        if launch.jobid is not None:
            self._ascii_ids = self._base.ascii_ids(launch.overrides)
            self.job_name = fluid.f58(launch.jobid, self._ascii_ids)
            self.tmpdir = f"{node.attrs['rundir']}/jobtmp-{node.attrs['rank']}-{self.job_name}"
            if launch.attempt:
                # An earlier attempt that is stuck still has its own.
                self.tmpdir += f".{launch.attempt}"

    def environment(self, local_id: int) -> Environment:
        launch, attrs = self._launch, self._node.attrs
        if launch.jobid is None:
            return self._base.updated({**launch.overrides, "FLUX_URI": attrs["local-uri"]})
        program, name = launch.program, self.job_name
        gpus = (
            None if program.gpus.mode == "off" else self._share(program.gpus, launch.gpus, local_id)
        )
        usual = _usual_variables(
            self._node,
            launch.nnodes,
            launch.ntasks,
            launch.task_ranks[local_id],
            local_id,
            launch.attempt,
            program.pmi,
            gpus,
            self._ascii_ids,
        )
        outer_ids = _respelt(attrs["jobid-path"], self._ascii_ids).rstrip("/")
        own = {
            **launch.overrides,
            "FLUX_JOB_ID": name,
            "FLUX_JOB_ID_PATH": f"{outer_ids}/{name}",
            "FLUX_JOB_TMPDIR": self.tmpdir,
            "FLUX_KVS_NAMESPACE": f"job-{launch.jobid}",
            # Or else the shared memory of two Open MPI jobs on a node has the same name.
            "OMPI_MCA_btl_vader_backing_directory": self.tmpdir,
        }
        if not program.env_templates and usual.variables.keys().isdisjoint(launch.overrides):
            return self._base.updated(own, usual)
        rendered = {key: self.render(text, local_id) for key, text in program.env_templates}
        return self._base.updated({**own, **usual.variables, **rendered})

    def cpus(self, local_id: int) -> list[int]:
        binding = self._launch.program.cpus
        if binding.mode == "off":
            return self._node.all_cpus
        chosen = self._share(binding, self._launch.cores, local_id)
        return bitset.members(chosen) if binding.mode == "map" else self._node.cpus_of(chosen)

    def _share(self, binding: Binding, bits: int, local_id: int) -> int:
        """A task's part of the job's cores or GPUs. Tasks that outnumber them share evenly."""
        if binding.mode == "on":
            return bits
        if binding.mode == "map":
            return binding.sets[local_id % len(binding.sets)]
        items, parts = bitset.members(bits), len(self._launch.task_ranks)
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
            "node.cores": bitset.to_idset(launch.cores),
            "node.gpus": bitset.to_idset(launch.gpus),
            "node.ncores": launch.cores.bit_count(),
            "node.ntasks": len(launch.task_ranks),
        }
