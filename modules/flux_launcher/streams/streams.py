"""All that a launch's tasks say and are told: their output, their input, and PMI."""

import os
import select
from dataclasses import dataclass

from flux_common.formats.idset import IDSET_FLAG_BRACKETS, IDSET_FLAG_RANGE, IDset
from flux_common.protocol.launcher import Launch
from flux_launcher.launch.starter import Task
from flux_launcher.launch.task_context import Setting
from flux_launcher.streams.input import Input
from flux_launcher.streams.output import STREAMS, Output
from flux_launcher.streams.pmi import Pmi


@dataclass(slots=True)
class Streams:
    output: Output
    input: Input
    pmi: Pmi

    def connect(self, task: Task) -> None:
        task.connected = True
        if task.stdin is not None:
            self.input.add(task.rank, task.stdin)
        for pipe in task.pipes:
            self.output.add(pipe)
        if task.pmi is not None:
            self.pmi.add(task.rank, task.pmi)

    def task_exited(self, task: Task) -> bool:
        """Returns whether the task had begun to use PMI, and not finalized."""
        self.input.close(task.rank)
        if task.pipes[0].terminal:
            self.output.hang_up(task.pipes[0])
        return self.pmi.task_exited(task.rank)

    def discard(self, tasks: list[Task]) -> None:
        self.output.discard()
        for task in tasks:
            self.input.close(task.rank)
            self.pmi.close(task.rank)

    def log_redirects(self, launch: Launch, setting: Setting) -> None:
        for stream, to in zip(STREAMS, (launch.program.stdout, launch.program.stderr), strict=True):
            if not to.path or (to.shared and launch.node):
                continue
            ranks_by_path: dict[str, list[int]] = {}
            for local_id, rank in enumerate(launch.task_ranks):
                ranks_by_path.setdefault(setting.render(to.path, local_id), []).append(rank)
            for path, ranks in ranks_by_path.items():
                ids = IDset(f"0-{launch.ntasks - 1}" if to.shared else ranks)
                text = ids.encode(IDSET_FLAG_RANGE | IDSET_FLAG_BRACKETS)
                self.output.log("redirect", {"stream": stream, "rank": text, "path": path})


def close_if_silent(task: Task) -> None:
    """For a task that has exited before it was connected: if it wrote nothing, it need not be."""
    out, err = task.pipes
    poller = select.poll()
    poller.register(out.descriptor, select.POLLIN)
    poller.register(err.descriptor, select.POLLIN)
    if poller.poll(0) == [(out.descriptor, select.POLLHUP), (err.descriptor, select.POLLHUP)]:
        task.connected = True
        for descriptor in (task.stdin, out.descriptor, err.descriptor, task.pmi):
            if descriptor is not None:
                os.close(descriptor)
