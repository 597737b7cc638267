"""What users may ask of a running job, besides the coordinator's input and pids.

job-exec.streams {id} -> {attempt, ntasks, interactive, stdin: whether it takes any now}
job-exec.resize  {id, rows, columns}      of the tasks' terminals
job-exec.inspect {id} -> {nodes}, as the launcher's ``inspection`` describes a node
"""

import errno
from collections.abc import Mapping
from typing import Any

from flux._errors import invalid
from flux._module import LATER, Request, request
from flux_modules.job_exec.real_run import RealRun
from flux_modules.job_exec.run import Run


class Users:
    def __init__(self, runs: Mapping[int, Run]) -> None:
        self._runs = runs

    def _run(self, request: Request) -> RealRun:
        run = self._runs.get(request.get("id", int))
        if not isinstance(run, RealRun) or run.finished:
            raise OSError(errno.ENOENT, "the job has no processes")
        return run

    @request("job-exec.streams")
    def _streams(self, request: Request) -> dict[str, Any]:
        run = self._run(request)
        program = run.order.spec.program
        return {
            "attempt": run.order.attempt,
            "ntasks": run.ntasks,
            "interactive": program.interactive,
            "stdin": run.started and not program.stdin_path,
        }

    @request("job-exec.resize")
    def _resize(self, request: Request) -> None:
        size = request.get("rows", int), request.get("columns", int)
        if not all(0 <= count <= 0xFFFF for count in size):
            raise invalid("that is not the size of a terminal")
        self._run(request).order_all("resize", *size)

    @request("job-exec.inspect")
    def _inspect(self, request: Request) -> Any:
        self._run(request).inspect(request)
        return LATER
