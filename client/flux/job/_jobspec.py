"""Jobspecs: what a job needs, and what it runs (RFC 25)."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from flux._environment import user_environment
from flux.util import get_treedict, parse_fsd, set_treedict

_Path = str | os.PathLike[str]


def _at_least_one(name: str, value: Any) -> int:
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be an integer of at least 1")
    return value


def _resources(
    nodes: int | None, slots: int, cores: int, gpus: int | None, exclusive: bool
) -> list[dict[str, Any]]:
    inside = [{"type": "core", "count": _at_least_one("the core count", cores)}]
    if gpus:
        inside.append({"type": "gpu", "count": _at_least_one("the GPU count", gpus)})
    slot = {"type": "slot", "count": slots, "with": inside, "label": "task"}
    if nodes is not None:
        only_us = {"exclusive": True} if exclusive else {}
        return [{"type": "node", "count": nodes, **only_us, "with": [slot]}]
    if exclusive:
        raise ValueError("exclusive can only be set with a node count")
    return [slot]


class JobspecV1:
    def __init__(
        self,
        resources: list[dict[str, Any]],
        tasks: list[dict[str, Any]],
        attributes: dict[str, Any],
        version: int = 1,
    ) -> None:
        self.jobspec: dict[str, Any] = {
            "resources": resources,
            "tasks": tasks,
            "attributes": attributes,
            "version": version,
        }

    @classmethod
    def _of(
        cls, command: Sequence[str], resources: list[dict[str, Any]], count: dict[str, int]
    ) -> "JobspecV1":
        if isinstance(command, str):
            raise TypeError("the command must be a list of words, not a string")
        tasks = [{"command": list(command), "slot": "task", "count": count}]
        return cls(resources, tasks, {"system": {"duration": 0}})

    @classmethod
    def from_command(
        cls,
        command: Sequence[str],
        num_tasks: int = 1,
        cores_per_task: int = 1,
        gpus_per_task: int | None = None,
        num_nodes: int | None = None,
        exclusive: bool = False,
        environment: Mapping[str, Any] | None = None,
    ) -> "JobspecV1":
        """A job of ``num_tasks`` copies of a command, in this process's environment."""
        slots, count = _at_least_one("the task count", num_tasks), {"per_slot": 1}
        if num_nodes is not None:
            if _at_least_one("the node count", num_nodes) > num_tasks:
                raise ValueError("node count must not be greater than task count")
            slots = -(-num_tasks // num_nodes)
            if num_tasks % num_nodes:
                count = {"total": num_tasks}
        resources = _resources(num_nodes, slots, cores_per_task, gpus_per_task, exclusive)
        jobspec = cls._of(command, resources, count)
        jobspec.environment = user_environment() if environment is None else environment
        return jobspec

    @classmethod
    def per_resource(
        cls,
        command: Sequence[str],
        ncores: int | None = None,
        nnodes: int | None = None,
        per_resource_type: str | None = None,
        per_resource_count: int | None = None,
        gpus_per_node: int | None = None,
        exclusive: bool = False,
        environment: Mapping[str, Any] | None = None,
    ) -> "JobspecV1":
        """A job of so many nodes or cores, with so many tasks on each ``node`` or ``core``."""
        if nnodes is not None:
            if (ncores or 0) % _at_least_one("the node count", nnodes):
                raise ValueError("number of cores must be evenly divisible by node count")
            cores = 1 if ncores is None else ncores // nnodes
            resources = _resources(nnodes, 1, cores, gpus_per_node, exclusive or ncores is None)
        elif ncores is None:
            raise ValueError("must specify node or core count with per_resource")
        elif gpus_per_node:
            raise ValueError("gpus_per_node requires a node count")
        else:
            resources = _resources(
                None, _at_least_one("the core count", ncores), 1, None, exclusive
            )
        jobspec = cls._of(command, resources, {"per_slot": 1})
        if per_resource_type is not None:
            count = 1 if per_resource_count is None else per_resource_count
            per = {"type": per_resource_type, "count": _at_least_one("the task count", count)}
            jobspec.setattr_shell_option("per-resource", per)
        jobspec.environment = user_environment() if environment is None else environment
        return jobspec

    @property
    def attributes(self) -> dict[str, Any]:
        attributes: dict[str, Any] = self.jobspec["attributes"]
        return attributes

    def getattr(self, key: str) -> Any:
        return get_treedict(self.jobspec, self._full_key(key))

    def setattr(self, key: str, val: Any) -> None:
        """Set a dotted key under ``attributes``, in ``system`` unless it says ``user``."""
        set_treedict(self.jobspec, self._full_key(key), val)

    def setattr_shell_option(self, key: str, val: Any) -> None:
        self.setattr(f"system.shell.options.{key}", val)

    @staticmethod
    def _full_key(key: str) -> str:
        key = key.removeprefix("attributes.")
        explicit = key.partition(".")[0] in ("system", "user", "")
        return f"attributes.{key.lstrip('.')}" if explicit else f"attributes.system.{key}"

    @property
    def duration(self) -> Any:
        """The time limit in seconds, or 0 for none. It may be set from a duration's text."""
        return self.getattr("duration")

    @duration.setter
    def duration(self, value: float | str) -> None:
        seconds = parse_fsd(str(value))
        self.setattr("duration", 0 if seconds == float("inf") else seconds)

    @property
    def cwd(self) -> Any:
        return self.getattr("cwd")

    @cwd.setter
    def cwd(self, value: _Path) -> None:
        self.setattr("cwd", os.fspath(value))

    @property
    def environment(self) -> Any:
        return self.getattr("environment")

    @environment.setter
    def environment(self, value: Mapping[str, Any]) -> None:
        self.setattr("environment", dict(value))

    def _redirect(self, key: str, path: _Path) -> None:
        self.setattr_shell_option(f"{key}.type", "file")
        self.setattr_shell_option(f"{key}.path", os.fspath(path))

    @property
    def stdin(self) -> Any:
        return self.getattr("shell.options.input.stdin.path")

    @stdin.setter
    def stdin(self, path: _Path) -> None:
        self._redirect("input.stdin", path)

    @property
    def stdout(self) -> Any:
        return self.getattr("shell.options.output.stdout.path")

    @stdout.setter
    def stdout(self, path: _Path) -> None:
        self._redirect("output.stdout", path)

    @property
    def stderr(self) -> Any:
        return self.getattr("shell.options.output.stderr.path")

    @stderr.setter
    def stderr(self, path: _Path) -> None:
        self._redirect("output.stderr", path)

    def dumps(self, **kwargs: Any) -> str:
        return json.dumps(self.jobspec, **kwargs)
