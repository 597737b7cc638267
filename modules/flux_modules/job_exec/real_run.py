"""A run with processes: its launches, one on each node, drawn together into one job."""

import errno
import os
import signal
import syslog
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from flux._errors import describe
from flux._jobs import fluid, taskmap
from flux._jobs.settings import kill_timeouts
from flux._jobs.status import SIGNAL_BASE
from flux._module import Request
from flux.idset import IDset
from flux_modules._launcher.protocol import PMI_TOO_MUCH, Launch
from flux_modules.job_exec import exec_log, output_log
from flux_modules.job_exec.barrier import Barrier
from flux_modules.job_exec.early_exits import EarlyExits
from flux_modules.job_exec.input_queue import InputQueue
from flux_modules.job_exec.output_flow import OutputFlow
from flux_modules.job_exec.part import Part
from flux_modules.job_exec.run import Order, Run, Surroundings
from flux_modules.job_exec.survey import Survey

_KILLED = SIGNAL_BASE + signal.SIGKILL


class RealRun(Run):
    # What most runs never change.
    _exit_code = 0
    #: The exit code of what brought the job down, which outranks those of its victims.
    _cause: int | None = None
    _cputime = 0.0
    _maxrss = 0
    #: For ``shell.task-exit``, which is logged only after ``shell.start``.
    _first_exit: tuple[int, ...] = ()
    _terminating = False
    _input: InputQueue | None = None
    _barrier: Barrier | None = None
    _survey: Survey | None = None

    def __init__(self, order: Order, around: Surroundings, serial: int) -> None:
        super().__init__(order, around)
        conduct, shares = order.spec.conduct, order.shares
        counts = taskmap.task_counts(shares, conduct.tasks_per)
        self.serial = serial
        self.ntasks = sum(counts)
        #: The launches that have not finished, by broker rank.
        self.parts = {
            share.rank: Part(share.rank, share.host, around.channel_to(share.rank), [])
            for share, count in zip(shares, counts, strict=True)
            if count
        }
        self._all_parts = list(self.parts.values())
        self._leader = shares[0].rank
        self._unstarted = len(self.parts)
        self._pid_requests: list[Request] = []
        if not order.attempt:
            now, expires = around.module.now(), bool(order.expiration)
            opening = output_log.opening(now, order.spec, self.ntasks, expires)
            self._recorder.record(self.key, urgent=False).output.append(opening)
        if conduct.hostfile:
            path = os.path.join(order.spec.program.cwd, conduct.hostfile)
            self.parts[self._leader].channel.order("read", serial, path)
        elif conduct.manual_map:
            size = len(self.parts), self.ntasks
            self._launch_as("the task map", lambda: taskmap.from_blocks(conduct.manual_map, *size))
        else:
            self._launch(taskmap.assign(counts, conduct.stride)[: len(self.parts)])

    @property
    def started(self) -> bool:
        return not self._unstarted

    @cached_property
    def _output(self) -> OutputFlow:
        limit = self.order.spec.conduct.output_limit
        return OutputFlow(self.serial, self.parts, self._leader, limit, self._around.output_room)

    @cached_property
    def _early_exits(self) -> EarlyExits:
        return EarlyExits(
            self.order.spec, self._after, partial(self.order_all, "ping"), self._blame
        )

    def _launch(self, task_ranks: list[list[int]]) -> None:
        order, base = self.order, self.order.environment
        self._taskmap = taskmap.blocks(task_ranks)
        attempt = order.attempt if order.spec.conduct.retries else None
        for node, part in enumerate(self._all_parts):
            share = order.shares[node]
            part.task_ranks = task_ranks[node]
            launch = Launch(
                order.spec.program,
                None if base is None else part.channel.environment_slot(base),
                order.overrides,
                *(order.jobid, node, len(task_ranks), self.ntasks, part.task_ranks),
                *(share.cores, share.gpus, self._taskmap, attempt),
            )
            part.channel.order("start", self.serial, launch.to_wire(order.spec.program_data))

    def _launch_as(self, source: str, place_tasks: Callable[[], list[list[int]]]) -> None:
        try:
            task_ranks = place_tasks()
        except ValueError as error:
            self._blame(f"{source} does not fit the job: {error}", 1)
        else:
            self._launch(task_ranks)

    # From the job manager, and from users

    def signal(self, number: int) -> None:
        self.order_all("signal", int(number))

    def terminate(self, number: int) -> None:
        self._doomed = True
        if not self._all_parts[0].task_ranks:
            self._end_parts(SIGNAL_BASE + number)
        if self.finished:
            return
        self.order_all("terminate", int(number))
        if not self._terminating:
            self._terminating = True
            self._after(self._around.kill_seconds, self._kill)

    def order_all(self, name: str, *details: Any) -> None:
        for part in self.parts.values():
            part.channel.order(name, self.serial, *details)

    def send_input(self, request: Request, data: bytes, end: bool, ranks: str | None) -> None:
        attempt = request.get("attempt", int, self.order.attempt)
        if self._unstarted or self.finished or attempt != self.order.attempt:
            raise OSError(errno.EPIPE, "the job is not running")
        self._input = self._input or InputQueue(self.parts, partial(self.order_all, "input"))
        self._input.add(request, data, end, ranks)

    def tell_pids(self, request: Request) -> None:
        if self.finished:
            request.fail(OSError(errno.ENOENT, "job is inactive"))
        elif self._unstarted:
            self._pid_requests.append(request)
        else:
            tasks = [
                (rank, part.host, pid)
                for part in self._all_parts
                for rank, pid in zip(part.task_ranks, part.pids or (), strict=False)
            ]
            request.reply({"tasks": sorted(tasks)})

    def inspect(self, request: Request) -> None:
        if not self._all_parts[0].task_ranks:
            host, path = self._all_parts[0].host, self.order.spec.conduct.hostfile
            state = {"tasks": [], "step": ("reading the hostfile", path)}
            request.reply({"nodes": [{"rank": self._leader, "host": host, **state}]})
            return
        if not (self._survey and self._survey.requests):
            hosts = {rank: part.host for rank, part in self.parts.items()}
            self._survey = Survey(self._around.module, hosts)
            self.order_all("inspect")
        self._survey.requests.append(request)

    # From the nodes

    def on_report(self, rank: int, name: str, details: list[Any]) -> None:
        if part := self.parts.get(rank):
            getattr(self, f"_on_{name}")(part, *details)

    def node_failed(self, rank: int, reason: str) -> None:
        part = self.parts[rank]
        self.fail(f"node failure on {part.host} (rank {rank}): {reason}", "node-failure")
        self._on_finished(part, _KILLED)

    def _on_read(self, _: Part, text: str) -> None:
        if not self._doomed:
            hosts = [part.host for part in self._all_parts]
            self._launch_as("the hostfile", lambda: taskmap.from_hostfile(text, hosts, self.ntasks))

    def _on_started(self, part: Part, pids: list[int]) -> None:
        part.pids = pids
        self._unstarted -= 1
        if not self._unstarted:
            record, now = self._recorder.record(self.key), self._around.module.now()
            record.exec_lines.append(
                exec_log.started(now, self._leader, len(self._all_parts), self._taskmap)
            )
            record.events.append(("start", None))
            if self._first_exit:
                self._log_first_exit()
            self._answer_pid_requests()

    def _on_output(self, part: Part, lines: bytes, stream: str = "", size: int = 0) -> None:
        self._output.store(self._recorder.record(self.key), part.rank, lines, stream, size)

    def _on_relay(self, part: Part, stream: str, data: bytes) -> None:
        self._output.relay(part.rank, stream, data)

    def _on_written(self, _: Part, source: int, size: int) -> None:
        self._output.credit(source, size)

    def _on_took(self, part: Part) -> None:
        if self._input:
            self._input.took(part.rank)

    def _on_inspected(self, part: Part, state: dict[str, Any]) -> None:
        if self._survey:
            self._survey.answer(part.rank, state)

    def _on_barrier(self, part: Part, values: dict[str, str]) -> None:
        if self._first_exit:
            part.channel.order("barrier", self.serial, None)
            return
        barrier = self._barrier = self._barrier or Barrier()
        if not barrier.enter(values):
            self._blame(PMI_TOO_MUCH, 1)
        elif barrier.arrivals == len(self._all_parts):
            channels = [part.channel for part in self.parts.values()]
            barrier.release(self._around.module, channels, self.serial)
            self._barrier = None

    def _on_exited(self, part: Part, task_rank: int, local_id: int, pid: int, status: int) -> None:
        if first := not self._first_exit:
            self._first_exit = (task_rank, local_id, pid, status)
            if not self._unstarted:
                self._log_first_exit()
            if self._barrier:
                self.order_all("barrier", None)
        if self.ntasks > 1:
            self._early_exits.exited(part.host, task_rank, status, first)

    def _on_deserted(self, part: Part, task_rank: int, status: int) -> None:
        self._early_exits.deserted(part.host, task_rank, status)

    def _on_signalled(self, _: Part) -> None:
        self._signalled = True

    def _on_cut_short(self, _: Part) -> None:
        self._cut_short = True

    def _on_pong(self, _: Part) -> None:
        self._early_exits.others_run()

    def _on_exception(self, _: Part, note: str, code: int) -> None:
        self._blame(note, code)

    def _on_finished(self, part: Part, code: int, cputime: float = 0.0, maxrss: int = 0) -> None:
        del self.parts[part.rank]
        self._exit_code = max(self._exit_code, code)
        self._cputime += cputime
        self._maxrss = max(self._maxrss, maxrss)
        if self._input:
            self._input.finished(part.rank)
        if self._survey:
            self._survey.answer(part.rank, {"tasks": []})
        if not self.parts:
            self._finish(
                (self._cause or self._exit_code) << 8,
                output_log.closing(self._around.module.now(), self.order.spec, self.ntasks),
                (round(self._cputime, 6), self._maxrss),
            )
            self._answer_pid_requests()
        elif len(self.parts) == 1 and self._leader in self.parts:
            self.parts[self._leader].channel.order("others-done", self.serial)

    # Tasks that will not die

    def _kill(self) -> None:
        self.order_all("terminate", int(signal.SIGKILL))
        self._after(kill_timeouts(self._around.module.host.config).give_up, self._give_up)

    def _give_up(self) -> None:
        """The nodes are drained first, so that no other job gets the cores."""
        module, ranks = self._around.module, str(IDset(list(self.parts)))
        reason = f"unkillable processes of job {fluid.f58(self.order.jobid, True)}"

        def end(error: object) -> None:
            if isinstance(error, OSError):
                module.log(syslog.LOG_ERR, f"cannot drain rank {ranks}: {describe(error)}")
            self.order_all("abandon")
            self._end_parts(_KILLED)

        module.log(syslog.LOG_ERR, f"draining rank {ranks}: {reason}")
        module.call("resource.drain", {"targets": ranks, "reason": reason}, end, end)

    # Details

    def _log_first_exit(self) -> None:
        line = exec_log.task_exited(self._around.module.now(), *self._first_exit)
        self._recorder.record(self.key).exec_lines.append(line)

    def _end_parts(self, code: int) -> None:
        for part in list(self.parts.values()):
            self._on_finished(part, code)

    def _blame(self, note: str, code: int) -> None:
        if not self._doomed:
            self._cause = code or 1
            self.fail(note)

    def _answer_pid_requests(self) -> None:
        while self._pid_requests:
            self.tell_pids(self._pid_requests.pop())
