"""What users may ask of a running job.

job-exec.input   {id, data, end, ranks}   answers when the tasks have room for more
job-exec.pids    {id} -> {tasks: [[task rank, host, pid]]}, once all have started
job-exec.streams {id} -> {attempt, ntasks, interactive, stdin: whether it takes any now}
job-exec.resize  {id, rows, columns}      of the tasks' terminals
job-exec.inspect {id} -> {nodes}, as the launcher's ``inspection`` describes a node
"""

import errno
from collections.abc import Mapping
from typing import Any

from flux_common.errors import invalid
from flux_common.formats.idset import IDset
from flux_common.module import LATER, Request, request
from flux_common.protocol.launcher import Resize
from flux_modules.job_exec.runs.real_run import RealRun
from flux_modules.job_exec.runs.run import Run

_MAX_INPUT_CHUNK = 1 << 20


class RunningJobService:
    def __init__(self, runs: Mapping[int, Run]) -> None:
        self._runs = runs

    def _run(self, request: Request) -> RealRun:
        run = self._runs.get(request.get("id", int))
        if not isinstance(run, RealRun) or not run.launches:
            raise OSError(errno.ENOENT, "the job has no processes")
        return run

    @request("job-exec.input")
    def _input(self, request: Request) -> Any:
        data, ranks = request.get("data", bytes, b""), request.get("ranks", str, None)
        if len(data) > _MAX_INPUT_CHUNK:
            sentence = f"input goes in pieces of at most {_MAX_INPUT_CHUNK} bytes"
            raise OSError(errno.EMSGSIZE, sentence)
        try:
            IDset(ranks or "")
        except ValueError as error:
            raise invalid(str(error)) from None
        self._run(request).send_input(request, data, request.get("end", bool, False), ranks)
        return LATER

    @request("job-exec.pids")
    def _pids(self, request: Request) -> Any:
        self._run(request).tell_pids(request)
        return LATER

    @request("job-exec.streams")
    def _streams(self, request: Request) -> Any:
        self._run(request).tell_streams(request)
        return LATER

    @request("job-exec.resize")
    def _resize(self, request: Request) -> None:
        size = request.get("rows", int), request.get("columns", int)
        if not all(0 <= count <= 0xFFFF for count in size):
            raise invalid("that is not the size of a terminal")
        run = self._run(request)
        run.order_all(Resize(run.serial, *size))

    @request("job-exec.signal-cause")
    def _signal_cause(self, request: Request) -> int:
        return int(self._run(request).explain_signal(request.get("signum", int)))

    @request("job-exec.inspect")
    def _inspect(self, request: Request) -> Any:
        self._run(request).inspect(request)
        return LATER
