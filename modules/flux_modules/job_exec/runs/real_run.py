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

from flux_common.errors import describe
from flux_common.formats import eventlog, fluid, taskmap
from flux_common.formats.config.settings import kill_timeouts
from flux_common.formats.exit_status import SIGNAL_BASE
from flux_common.formats.idset import IDset
from flux_common.module import Request
from flux_common.protocol.execution import Cause, RunStarted, Setback, StartRun
from flux_common.protocol.launcher import (
    PMI_TOO_MUCH,
    Abandon,
    CutShort,
    Deserted,
    EnteredBarrier,
    Exited,
    Failed,
    Finished,
    HostfileRead,
    InputTaken,
    Inspect,
    Inspected,
    LaunchOrder,
    LeaveBarrier,
    OthersDone,
    OutputEvents,
    Ping,
    ReadHostfile,
    Relay,
    Report,
    SendInput,
    Signal,
    Signalled,
    Start,
    Started,
    StillRunning,
    Terminate,
    Written,
)
from flux_common.protocol.messages import unreachable
from flux_modules.job_exec.channel import RemoteLaunch
from flux_modules.job_exec.runs import logs
from flux_modules.job_exec.runs.barrier import Barrier
from flux_modules.job_exec.runs.early_exits import EarlyExits
from flux_modules.job_exec.runs.input_queue import InputQueue
from flux_modules.job_exec.runs.inspection import PendingInspection
from flux_modules.job_exec.runs.output_flow import OutputFlow
from flux_modules.job_exec.runs.run import Run, RunServices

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
    _first_exit: Exited | None = None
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
    _inspection: PendingInspection | None = None

    def __init__(self, order: StartRun, services: RunServices, serial: int) -> None:
        super().__init__(order, services)
        self.serial = serial
        #: The launches that have not finished, by broker rank.
        self.launches: dict[int, RemoteLaunch] = {}
        self._pid_requests: list[Request] = []

    def begin(self) -> None:
        super().begin()
        order, services, serial = self.order, self._services, self.serial
        exec_options, shares = order.spec.exec_options, order.shares
        counts = taskmap.task_counts(shares, exec_options.tasks_per)
        self.ntasks = sum(counts)
        self.launches = {
            share.rank: RemoteLaunch(share.rank, share.host, services.channel_to(share.rank), [])
            for share, count in zip(shares, counts, strict=True)
            if count
        }
        self._all_launches = list(self.launches.values())
        self._leader = shares[0].rank
        self._unstarted = len(self.launches)
        if not order.attempt:
            now, expires = services.module.now(), bool(order.expiration)
            opening = logs.output_opening(now, order.spec, self.ntasks, expires)
            self._recorder.record(self.key, urgent=False).output.append(opening)
        if exec_options.hostfile:
            path = os.path.join(order.spec.program.cwd, exec_options.hostfile)
            self.launches[self._leader].channel.order(ReadHostfile(serial, path))
        elif exec_options.manual_map:
            size = len(self.launches), self.ntasks
            self._launch_as(
                "the task map", lambda: taskmap.from_blocks(exec_options.manual_map, *size)
            )
        else:
            self._launch(taskmap.assign(counts, exec_options.stride)[: len(self.launches)])

    @property
    def started(self) -> bool:
        return not self._unstarted

    @cached_property
    def _output(self) -> OutputFlow:
        limit = self.order.spec.exec_options.output_limit
        return OutputFlow(self.serial, self.launches, self._leader, limit)

    @cached_property
    def _early_exits(self) -> EarlyExits:
        return EarlyExits(
            self.order.spec, self._after, partial(self.order_all, Ping(self.serial)), self._blame
        )

    def _launch(self, task_ranks: list[list[int]]) -> None:
        order, base = self.order, self.order.environment
        self._taskmap = taskmap.blocks(task_ranks)
        attempt = order.attempt if order.spec.exec_options.may_run_again else None
        for node, launch in enumerate(self._all_launches):
            share = order.shares[node]
            start = Start(
                self.serial,
                order.spec.program_data,
                None if base is None else launch.channel.environment_slot(base),
                order.overrides,
                *(order.jobid, node, len(task_ranks), self.ntasks, task_ranks[node]),
                *(share.cores, share.gpus, self._taskmap, attempt),
            )
            launch.channel.order(start)
            launch.task_ranks = task_ranks[node]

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
        self.order_all(Signal(self.serial, int(number)))

    def terminate(self, number: int) -> None:
        self._doomed = True
        self._end_tasks(number)

    def interrupt(self, setback: Setback, number: int, delay: float) -> None:
        """Whether that has cost the job its result is known only when the tasks have exited."""
        is_first, self._interruption = not self._interruption, setback
        if not self.launches:
            self._conclude()
        elif is_first:
            self._after(delay, partial(self._end_interrupted_tasks, number))

    def _end_interrupted_tasks(self, number: int) -> None:
        if not self._signalled:
            self._end_tasks(number)
            return
        # A second signal could break off the handler that is saving a task's work.
        for launch in self.launches.values():
            if not launch.signalled:
                launch.channel.order(Terminate(self.serial, int(number)))
        self._after(self._services.kill_seconds, partial(self._end_tasks, number))

    def _end_tasks(self, number: int) -> None:
        if not self.launches:
            self._conclude()
        elif not self._all_launches[0].task_ranks:
            self._end_launches(SIGNAL_BASE + number)
        elif not self._terminating:
            self._terminating = True
            self.order_all(Terminate(self.serial, int(number)))
            self._after(self._services.kill_seconds, self._kill)

    def order_all(self, order: LaunchOrder) -> None:
        for launch in self.launches.values():
            launch.channel.order(order)

    def send_input(self, request: Request, data: bytes, end: bool, ranks: str | None) -> None:
        attempt = request.get("attempt", int, self.order.attempt)
        if self._unstarted or self.finished or attempt != self.order.attempt:
            raise OSError(errno.EPIPE, "the job is not running")
        self._input = self._input or InputQueue(
            self.launches, lambda *piece: self.order_all(SendInput(self.serial, *piece))
        )
        self._input.add(request, data, end, ranks)

    def tell_pids(self, request: Request) -> None:
        if not self.launches:
            request.fail(OSError(errno.ENOENT, "job is inactive"))
        elif self._unstarted:
            self._pid_requests.append(request)
        else:
            tasks = [
                (rank, launch.host, pid)
                for launch in self._all_launches
                for rank, pid in zip(launch.task_ranks, launch.pids or (), strict=False)
            ]
            request.reply({"tasks": sorted(tasks)})

    def inspect(self, request: Request) -> None:
        if not self._all_launches[0].task_ranks:
            host, path = self._all_launches[0].host, self.order.spec.exec_options.hostfile
            state = {"tasks": [], "step": ("reading the hostfile", path)}
            request.reply({"nodes": [{"rank": self._leader, "host": host, **state}]})
            return
        if not (self._inspection and self._inspection.requests):
            hosts = {rank: launch.host for rank, launch in self.launches.items()}
            self._inspection = PendingInspection(self._services.module, hosts)
            self.order_all(Inspect(self.serial))
        self._inspection.requests.append(request)

    # From the nodes

    def on_report(self, rank: int, report: Report) -> None:
        if not (launch := self.launches.get(rank)):
            return
        try:
            if not self._aborted:
                self._dispatch(launch, report)
                return
        except Exception as error:
            self.abort(error)
        if isinstance(report, Finished):
            self._drop_launch(rank)

    def _dispatch(self, launch: RemoteLaunch, report: Report) -> None:
        match report:
            case Started():
                self._on_started(launch, report.pids)
            case Exited():
                self._on_exited(launch, report)
            case Finished():
                self._on_finished(launch, report)
            case OutputEvents():
                self._on_output(launch, report)
            case Relay():
                self._output.relay(launch.rank, report.stream, report.data)
            case Written():
                self._output.credit(report.source_rank, report.size)
            case InputTaken():
                if self._input:
                    self._input.took(launch.rank)
            case EnteredBarrier():
                self._on_barrier(launch, report.values)
            case HostfileRead():
                self._on_hostfile(report.text)
            case Inspected():
                if self._inspection:
                    self._inspection.answer(launch.rank, report.state)
            case Deserted():
                self._early_exits.deserted(launch.host, report.task_rank, report.wait_status)
            case StillRunning():
                self._early_exits.others_run()
            case Signalled():
                self._signalled = launch.signalled = True
            case CutShort():
                self._cut_short = True
            case Failed():
                self._blame(report.note, report.exit_code)
            case _:
                unreachable(report)

    def node_failed(self, rank: int, reason: str) -> None:
        launch = self.launches[rank]
        if not self._interruption:
            note = f"node failure on {launch.host} (rank {rank}): {reason}"
            self.fail(note, "node-failure", Cause.NODE_LOST)
        self.on_report(rank, Finished(self.serial, _KILLED))

    def _on_hostfile(self, text: str) -> None:
        if not (self._doomed or self._interruption):
            hosts = [launch.host for launch in self._all_launches]
            self._launch_as("the hostfile", lambda: taskmap.from_hostfile(text, hosts, self.ntasks))

    def _on_started(self, launch: RemoteLaunch, pids: list[int]) -> None:
        launch.pids = pids
        self._unstarted -= 1
        if not self._unstarted:
            record, now = self._recorder.record(self.key), self._services.module.now()
            record.exec_lines.append(
                logs.tasks_started(now, self._leader, len(self._all_launches), self._taskmap)
            )
            record.events.append(RunStarted())
            if self._first_exit:
                self._log_first_exit(self._first_exit)
            self._answer_pid_requests()

    def _on_output(self, launch: RemoteLaunch, events: OutputEvents) -> None:
        record = self._recorder.record(self.key)
        self._output.store(record, launch.rank, events.lines, events.stream, events.size)

    def _on_barrier(self, launch: RemoteLaunch, values: dict[str, str]) -> None:
        if self._first_exit:
            launch.channel.order(LeaveBarrier(self.serial, None))
            return
        barrier = self._barrier = self._barrier or Barrier()
        if not barrier.enter(values):
            self._blame(PMI_TOO_MUCH, 1)
        elif barrier.arrivals == len(self._all_launches):
            channels = [launch.channel for launch in self.launches.values()]
            barrier.release(self._services.module, channels, self.serial)
            self._barrier = None

    def _on_exited(self, launch: RemoteLaunch, exited: Exited) -> None:
        if first := not self._first_exit:
            self._first_exit = exited
            if not self._unstarted:
                self._log_first_exit(exited)
            if self._barrier:
                self.order_all(LeaveBarrier(self.serial, None))
        if self.ntasks > 1:
            self._early_exits.exited(launch.host, exited.task_rank, exited.wait_status, first)

    def _on_finished(self, launch: RemoteLaunch, finished: Finished) -> None:
        del self.launches[launch.rank]
        self._exit_code = max(self._exit_code, finished.exit_code)
        self._cputime += finished.cputime
        self._maxrss = max(self._maxrss, finished.maxrss)
        if self._input:
            self._input.finished(launch.rank)
        if self._inspection:
            self._inspection.answer(launch.rank, {"tasks": []})
        if not self.launches:
            self._answer_pid_requests()
            if seconds := self._doubt(self._exit_code):
                self._in_doubt = True
                self.expire_at(0)
                self._after(seconds, self._conclude)
            else:
                self._conclude()
        elif len(self.launches) == 1 and self._leader in self.launches:
            self.launches[self._leader].channel.order(OthersDone(self.serial))

    # The verdict

    def _doubt(self, code: int) -> float:
        """How long to wait for news that the end of the allocation caused this exit code."""
        if self._doomed or self._interruption:
            return 0.0
        if self._signalled:
            return _DOUBT_AFTER_SIGTERM
        if "statedir" not in self._services.module.host.attrs:
            return 0.0
        if code == _TERMINATED:
            return 0.0 if self._sent_sigterm else _DOUBT_AFTER_SIGTERM
        if not self.order.spec.exec_options.may_run_again:
            return 0.0
        is_long = self._services.module.now() - self._began > _LONG_RUN_SECONDS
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
            logs.output_closing(self._services.module.now(), self.order.spec, self.ntasks),
            (round(self._cputime, 6), self._maxrss),
        )

    # After a fault, the run only waits for its launches to end

    def _end_after_fault(self) -> None:
        self._aborted = True
        self.order_all(Terminate(self.serial, int(signal.SIGKILL)))
        self._after(kill_timeouts(self._services.module.host.config).give_up, self._give_up)
        unlaunched = [rank for rank, launch in self.launches.items() if not launch.task_ranks]
        for rank in unlaunched or [-1]:
            self._drop_launch(rank)

    def _drop_launch(self, rank: int) -> None:
        if self.launches.pop(rank, None) and self._input:
            self._input.finished(rank)
        if not (self.launches or self.finished):
            self._answer_pid_requests()
            self._finish(_KILLED << 8)

    # Tasks that will not die

    def _kill(self) -> None:
        self.order_all(Terminate(self.serial, int(signal.SIGKILL)))
        self._after(kill_timeouts(self._services.module.host.config).give_up, self._give_up)

    def _give_up(self) -> None:
        """The nodes are drained first, so that no other job gets the cores."""
        module, ranks = self._services.module, str(IDset(list(self.launches)))
        reason = f"unkillable processes of job {fluid.f58(self.order.jobid, True)}"

        def end(error: object) -> None:
            if isinstance(error, OSError):
                module.log(syslog.LOG_ERR, f"cannot drain rank {ranks}: {describe(error)}")
            self.order_all(Abandon(self.serial))
            self._end_launches(_KILLED)

        module.log(syslog.LOG_ERR, f"draining rank {ranks}: {reason}")
        module.call("resource.drain", {"targets": ranks, "reason": reason}, end, end)

    # Details

    def _log_first_exit(self, first: Exited) -> None:
        line = eventlog.task_exit_line(self._services.module.now(), *first[1:])
        self._recorder.record(self.key).exec_lines.append(line)

    def _end_launches(self, code: int) -> None:
        for rank in list(self.launches):
            self.on_report(rank, Finished(self.serial, code))

    def _answer_pid_requests(self) -> None:
        while self._pid_requests:
            self.tell_pids(self._pid_requests.pop())
