"""The options that say how many tasks a job has, and what they need."""

from typing import Annotated

from typer import Option

from flux.job import JobspecV1
from flux_cmd.framework.cli import Options
from flux_cmd.framework.values import parse_count


class NodeOptions(Options):
    nodes: Annotated[
        str | None, Option("-N", "--nodes", metavar="N", help="Spread the job over N nodes.")
    ] = None
    exclusive: Annotated[bool, Option("-x", "--exclusive", help="Take whole nodes.")] = False


class TaskOptions(NodeOptions):
    ntasks: Annotated[str | None, Option("-n", "--ntasks", metavar="N", help="Run N tasks.")] = None
    cores_per_task: Annotated[
        str | None, Option("-c", "--cores-per-task", metavar="N", help="Give each task N cores.")
    ] = None
    gpus_per_task: Annotated[
        str | None, Option("-g", "--gpus-per-task", metavar="N", help="Give each task N GPUs.")
    ] = None
    cores: Annotated[str | None, Option("--cores", metavar="N", help="Take N cores in all.")] = None
    tasks_per_node: Annotated[
        str | None, Option("--tasks-per-node", metavar="N", help="Run N tasks on each node.")
    ] = None
    tasks_per_core: Annotated[
        str | None, Option("--tasks-per-core", metavar="N", help="Run N tasks on each core.")
    ] = None
    gpus_per_node: Annotated[
        str | None, Option("--gpus-per-node", metavar="N", help="Take N GPUs on each node.")
    ] = None
    taskmap: Annotated[
        str | None, Option("--taskmap", metavar="SCHEME", help="block, or cyclic[:STRIDE].")
    ] = None

    def _count(self, name: str) -> int | None:
        return parse_count(f"--{name.replace('_', '-')}", getattr(self, name))

    def sized_jobspec(self, command: list[str]) -> JobspecV1:
        per_task = (self.ntasks, self.cores_per_task, self.gpus_per_task)
        per_resource = (self.cores, self.tasks_per_node, self.tasks_per_core, self.gpus_per_node)
        is_per_resource = any(value is not None for value in per_resource)
        if is_per_resource and any(value is not None for value in per_task):
            raise ValueError("Per-resource options can't be used with per-task options")
        jobspec = self._per_resource(command) if is_per_resource else self._per_task(command)
        if self.taskmap:
            scheme, _, value = self.taskmap.partition(":")
            extra = {"value": value} if value else {}
            jobspec.setattr_shell_option("taskmap", {"scheme": scheme, **extra})
        return jobspec

    def _per_task(self, command: list[str]) -> JobspecV1:
        nodes, tasks, cores = map(self._count, ("nodes", "ntasks", "cores_per_task"))
        return JobspecV1.from_command(
            command,
            num_tasks=(nodes or 1) if tasks is None else tasks,
            cores_per_task=1 if cores is None else cores,
            gpus_per_task=self._count("gpus_per_task"),
            num_nodes=nodes,
            exclusive=self.exclusive or (nodes is not None and tasks is None),
            environment={},
        )

    def _per_resource(self, command: list[str]) -> JobspecV1:
        per_node, per_core = map(self._count, ("tasks_per_node", "tasks_per_core"))
        if per_node is not None and per_core is not None:
            raise ValueError("--tasks-per-node can't be used with --tasks-per-core")
        unit = "node" if per_node is not None else "core" if per_core is not None else None
        return JobspecV1.per_resource(
            command,
            ncores=self._count("cores"),
            nnodes=self._count("nodes"),
            per_resource_type=unit,
            per_resource_count=per_core if per_node is None else per_node,
            gpus_per_node=self._count("gpus_per_node"),
            exclusive=self.exclusive,
            environment={},
        )
