"""A run with processes: its launches, one on each node, drawn together into one job.

A batch system ends an allocation by sending SIGTERM to every process, in no order. So tasks may die
of it before rank 0 has heard. A run whose end looks like that waits a moment for its verdict, and
holds its resources meanwhile, so that no other job starts on the way down.
"""

import errno
import os
import signal
import syslog
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from flux_common.errors import describe
from flux_common.formats import fluid, taskmap
from flux_common.formats.config.settings import kill_timeouts
from flux_common.formats.exit_status import SIGNAL_BASE
from flux_common.formats.idset import IDset
from flux_common.module import Request
from flux_common.protocol.execution import Cause, Setback
from flux_common.protocol.launcher import PMI_TOO_MUCH, Launch
from flux_modules.job_exec.runs import exec_log, output_log
from flux_modules.job_exec.runs.barrier import Barrier
from flux_modules.job_exec.runs.early_exits import EarlyExits
from flux_modules.job_exec.runs.input_queue import InputQueue
from flux_modules.job_exec.runs.inspection import Survey
from flux_modules.job_exec.runs.output_flow import OutputFlow
from flux_modules.job_exec.runs.remote_launch import Part
from flux_modules.job_exec.runs.run import Order, Run, Surroundings

_KILLED = SIGNAL_BASE + signal.SIGKILL
_TERMINATED = SIGNAL_BASE + signal.SIGTERM
# How long a verdict waits after a SIGTERM that we did not send, and after any other failure, which
# may be a handler of that signal.
_DOUBT_AFTER_SIGTERM, _BRIEF_DOUBT = 2.0, 0.2
# A script whose program got the signal first may even exit with 0. A run this long can afford to
# doubt that too.
_LONG_RUN_SECONDS = 100 * _BRIEF_DOUBT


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
    #: Whether a user has sent the tasks SIGTERM through us.
    _sent_sigterm = False
    #: Whether a launcher's SIGTERM, or our order to terminate, found tasks still running.
    _signalled = _cut_short = False
    _interruption: Setback | None = None
    #: The note and exit code of a blame that waits for its verdict.
    _suspicion: tuple[str, int] | None = None
    #: Whether a verdict has been put off.
    _in_doubt = False
    _aborted = False
    _input: InputQueue | None = None
    _barrier: Barrier | None = None
    _survey: Survey | None = None

    def __init__(self, order: Order, around: Surroundings, serial: int) -> None:
        super().__init__(order, around)
        self.serial = serial
        #: The launches that have not finished, by broker rank.
        self.parts: dict[int, Part] = {}
        self._pid_requests: list[Request] = []

    def begin(self) -> None:
        super().begin()
        order, around, serial = self.order, self._around, self.serial
        exec_options, shares = order.spec.exec_options, order.shares
        counts = taskmap.task_counts(shares, exec_options.tasks_per)
        self.ntasks = sum(counts)
        self.parts = {
            share.rank: Part(share.rank, share.host, around.channel_to(share.rank), [])
            for share, count in zip(shares, counts, strict=True)
            if count
        }
        self._all_parts = list(self.parts.values())
        self._leader = shares[0].rank
        self._unstarted = len(self.parts)
        if not order.attempt:
            now, expires = around.module.now(), bool(order.expiration)
            opening = output_log.opening(now, order.spec, self.ntasks, expires)
            self._recorder.record(self.key, urgent=False).output.append(opening)
        if exec_options.hostfile:
            path = os.path.join(order.spec.program.cwd, exec_options.hostfile)
            self.parts[self._leader].channel.order("read", serial, path)
        elif exec_options.manual_map:
            size = len(self.parts), self.ntasks
            self._launch_as(
                "the task map", lambda: taskmap.from_blocks(exec_options.manual_map, *size)
            )
        else:
            self._launch(taskmap.assign(counts, exec_options.stride)[: len(self.parts)])

    @property
    def started(self) -> bool:
        return not self._unstarted

    @cached_property
    def _output(self) -> OutputFlow:
        limit = self.order.spec.exec_options.output_limit
        return OutputFlow(self.serial, self.parts, self._leader, limit)

    @cached_property
    def _early_exits(self) -> EarlyExits:
        return EarlyExits(
            self.order.spec, self._after, partial(self.order_all, "ping"), self._blame
        )

    def _launch(self, task_ranks: list[list[int]]) -> None:
        order, base = self.order, self.order.environment
        self._taskmap = taskmap.blocks(task_ranks)
        attempt = order.attempt if order.spec.exec_options.may_run_again else None
        for node, part in enumerate(self._all_parts):
            share = order.shares[node]
            launch = Launch(
                order.spec.program,
                None if base is None else part.channel.environment_slot(base),
                order.overrides,
                *(order.jobid, node, len(task_ranks), self.ntasks, task_ranks[node]),
                *(share.cores, share.gpus, self._taskmap, attempt),
            )
            part.channel.order("start", self.serial, launch.to_wire(order.spec.program_data))
            part.task_ranks = task_ranks[node]

    def _launch_as(self, source: str, place_tasks: Callable[[], list[list[int]]]) -> None:
        try:
            task_ranks = place_tasks()
        except ValueError as error:
            self._blame(f"{source} does not fit the job: {error}", 1)
        else:
            self._launch(task_ranks)

    # From the job manager, and from users

    def signal(self, number: int) -> None:
        self._sent_sigterm |= number == signal.SIGTERM
        self.order_all("signal", int(number))

    def terminate(self, number: int) -> None:
        self._doomed = True
        self._end_tasks(number)

    def interrupt(self, setback: Setback, number: int, delay: float) -> None:
        """Whether that has cost the job its result is known only when the tasks have exited."""
        is_first, self._interruption = not self._interruption, setback
        if not self.parts:
            self._conclude()
        elif is_first:
            self._after(delay, partial(self._end_interrupted_tasks, number))

    def _end_interrupted_tasks(self, number: int) -> None:
        if not self._signalled:
            self._end_tasks(number)
            return
        # A second signal could break off the handler that is saving a task's work.
        for part in self.parts.values():
            if not part.signalled:
                part.channel.order("terminate", self.serial, int(number))
        self._after(self._around.kill_seconds, partial(self._end_tasks, number))

    def _end_tasks(self, number: int) -> None:
        if not self.parts:
            self._conclude()
        elif not self._all_parts[0].task_ranks:
            self._end_parts(SIGNAL_BASE + number)
        elif not self._terminating:
            self._terminating = True
            self.order_all("terminate", int(number))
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
        if not self.parts:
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
            host, path = self._all_parts[0].host, self.order.spec.exec_options.hostfile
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
        if not (part := self.parts.get(rank)):
            return
        try:
            if not self._aborted:
                getattr(self, f"_on_{name}")(part, *details)
                return
        except Exception as error:
            self.abort(error)
        if name == "finished":
            self._drop_part(rank)

    def node_failed(self, rank: int, reason: str) -> None:
        part = self.parts[rank]
        if not self._interruption:
            note = f"node failure on {part.host} (rank {rank}): {reason}"
            self.fail(note, "node-failure", Cause.NODE_LOST)
        self.on_report(rank, "finished", [_KILLED])

    def _on_read(self, _: Part, text: str) -> None:
        if not (self._doomed or self._interruption):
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

    def _on_signalled(self, part: Part) -> None:
        self._signalled = part.signalled = True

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
            self._answer_pid_requests()
            if seconds := self._doubt(self._exit_code):
                self._in_doubt = True
                self.expire_at(0)
                self._after(seconds, self._conclude)
            else:
                self._conclude()
        elif len(self.parts) == 1 and self._leader in self.parts:
            self.parts[self._leader].channel.order("others-done", self.serial)

    # The verdict

    def _doubt(self, code: int) -> float:
        """How long to wait for news that the end of the allocation caused this exit code."""
        if self._doomed or self._interruption:
            return 0.0
        if self._signalled:
            return _DOUBT_AFTER_SIGTERM
        if "statedir" not in self._around.module.host.attrs:
            return 0.0
        if code == _TERMINATED:
            return 0.0 if self._sent_sigterm else _DOUBT_AFTER_SIGTERM
        if not self.order.spec.exec_options.may_run_again:
            return 0.0
        is_long = self._around.module.now() - self._began > _LONG_RUN_SECONDS
        return _BRIEF_DOUBT if code or is_long else 0.0

    def _blame(self, note: str, code: int) -> None:
        if not self._suspicion:
            self._suspicion = note, code
            if seconds := self._doubt(code or 1):
                self._in_doubt = True
                self._after(seconds, self._confirm_blame)
            else:
                self._confirm_blame()

    def _confirm_blame(self) -> None:
        if self._suspicion and not (self._doomed or self._interruption):
            note, code = self._suspicion
            self._cause = code or 1
            self.fail(note)

    def _conclude(self) -> None:
        if self.finished:
            return
        self._confirm_blame()
        # A task that saves its work at the signal may well exit with 0, and is not done.
        harmed = self._exit_code or self._in_doubt or self._signalled or self._cut_short
        if (setback := self._interruption) and harmed:
            self.fail(setback.note, setback.kind, setback.cause)
        self._finish(
            (self._cause or self._exit_code) << 8,
            output_log.closing(self._around.module.now(), self.order.spec, self.ntasks),
            (round(self._cputime, 6), self._maxrss),
        )

    # After a fault, the run only waits for its launches to end

    def _end_after_fault(self) -> None:
        self._aborted = True
        self.order_all("terminate", int(signal.SIGKILL))
        self._after(kill_timeouts(self._around.module.host.config).give_up, self._give_up)
        unlaunched = [rank for rank, part in self.parts.items() if not part.task_ranks]
        for rank in unlaunched or [-1]:
            self._drop_part(rank)

    def _drop_part(self, rank: int) -> None:
        if self.parts.pop(rank, None) and self._input:
            self._input.finished(rank)
        if not (self.parts or self.finished):
            self._answer_pid_requests()
            self._finish(_KILLED << 8)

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
        for rank in list(self.parts):
            self.on_report(rank, "finished", [code])

    def _answer_pid_requests(self) -> None:
        while self._pid_requests:
            self.tell_pids(self._pid_requests.pop())
