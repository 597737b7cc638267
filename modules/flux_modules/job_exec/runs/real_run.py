"""A run with processes: its launches, one on each node, drawn together into one job."""

import errno
import math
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
from flux_common.protocol.adoption import (
    AgentOrder,
    AgentReport,
    LauncherLost,
    LeftBarrier,
    LimitReached,
    SetTimeLimit,
    TimedOut,
    WriteTaken,
)
from flux_common.protocol.execution import (
    SIGTERM_SPREAD_SECONDS,
    Cause,
    RunStarted,
    Setback,
    SignalCause,
    StartRun,
)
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
    LeaveBarrier,
    OthersDone,
    OutputEvents,
    Ping,
    ReadHostfile,
    Relay,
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
from flux_modules.job_exec.runs.doubt import Doubt
from flux_modules.job_exec.runs.early_exits import EarlyExits
from flux_modules.job_exec.runs.gathering import Barrier, PendingInspection
from flux_modules.job_exec.runs.input_queue import InputQueue
from flux_modules.job_exec.runs.output_flow import OutputFlow
from flux_modules.job_exec.runs.run import TIMEOUT, Logged, Run, RunServices

_KILLED = SIGNAL_BASE + signal.SIGKILL
# How long the nodes of an adopted run get to deliver the output that they have held.
_CATCH_UP_SECONDS = 30.0


class RealRun(Run):
    # These are class attributes because most runs never change them, and there are many runs.
    _exit_code = 0
    #: The exit code of what brought the job down, which outranks those of its victims.
    _cause: int | None = None
    _cputime = 0.0
    _maxrss = 0
    #: For ``shell.task-exit``, which is logged only after ``shell.start``.
    _first_exit: Exited | None = None
    _terminating = False
    #: When we last passed SIGTERM on to the tasks.
    _sigterm_passed_at = 0.0
    #: The last signal that we passed on, until a nested instance has asked about it.
    _passed_signal = 0
    #: The note and exit code of a failure that is in doubt.
    _suspicion: tuple[str, int] | None = None
    _aborted = False
    _input: InputQueue | None = None
    _barrier: Barrier | None = None
    #: The last barrier that any node of an adopted run had passed.
    _last_barrier: LeftBarrier | None = None
    _inspection: PendingInspection | None = None

    def __init__(self, order: StartRun, services: RunServices) -> None:
        super().__init__(order, services)
        #: The launches that have not finished, by broker rank.
        self.launches: dict[int, RemoteLaunch] = {}
        self._awaiting_start: list[Callable[[], None]] = []
        self._doubt = Doubt(services.has_statedir, order.spec.exec_options.may_run_again)

    def begin(self) -> None:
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
        expires = bool(order.expiration)
        header = logs.output_opening(self._began, order.spec, self.ntasks, expires)
        self._open_logs(b"" if order.attempt else header)
        if expires:
            self.expire_at(order.expiration)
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

    @cached_property
    def _output(self) -> OutputFlow:
        limit = self.order.spec.exec_options.output_limit
        return OutputFlow(self._recorder, self.key, self.launches, self._leader, limit)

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
        self._passed_signal = number
        if number == signal.SIGTERM:
            self._sigterm_passed_at = self._services.module.now()
        self.order_all(Signal(self.serial, int(number)))

    def explain_signal(self, number: int) -> SignalCause:
        """For an instance that is this job, and has just got that signal."""
        passed, self._passed_signal = self._passed_signal, 0
        if self._terminating or self._doubt.interruption:
            return SignalCause.JOB_ENDING
        return SignalCause.PASSED_ON if passed == number else SignalCause.UNKNOWN

    def expire_at(self, expiration: float) -> None:
        if not self._services.module.host.served:
            super().expire_at(expiration)
        elif expiration != self._expiration:
            self._expiration, left = expiration, expiration - self._services.module.now()
            warning = self.order.spec.exec_options.warning
            self.order_all(SetTimeLimit(self.serial, expiration, left, warning))

    def _expire(self) -> None:
        is_instances_limit = self._expiration == self._services.deadline()
        if is_instances_limit and self._is_kept:
            self.interrupt(TIMEOUT._replace(cause=Cause.END), signal.SIGTERM, 0.0)
        else:
            super()._expire()

    @property
    def _is_kept(self) -> bool:
        return self._doubt.has_statedir and self._doubt.may_run_again

    def terminate(self, number: int) -> None:
        self._doomed = True
        self._end_tasks(number)

    def interrupt(self, setback: Setback, number: int, delay: float) -> None:
        """Whether that has cost the job its result is known only when the tasks have exited."""
        is_first, self._doubt.interruption = not self._doubt.interruption, setback
        self.expire_at(0)  # Its own time limit must not break off the saving of its work.
        number = signal.SIGTERM if self._is_kept else number
        if not self.launches:
            self._conclude()
        elif is_first:
            self._after(delay, partial(self._end_interrupted_tasks, number))

    def _end_interrupted_tasks(self, number: int) -> None:
        just_passed = self._services.module.now() - self._sigterm_passed_at < SIGTERM_SPREAD_SECONDS
        if not (just_passed or self._doubt.signalled):
            self._end_tasks(number)
            return
        # A second signal could break off the handler that is saving a task's work.
        for launch in self.launches.values():
            if not (just_passed or launch.signalled):
                launch.channel.order(Terminate(self.serial, int(number)))
        self._after(self._services.kill_seconds, partial(self._end_tasks, number))

    def _end_tasks(self, number: int) -> None:
        if not self.launches:
            self._conclude()
        elif not self._all_launches[0].task_ranks:
            if self.order.adopted:  # An earlier leader may have got further.
                self.order_all(Terminate(self.serial, int(signal.SIGKILL)))
            self._end_launches(SIGNAL_BASE + number)
        elif not self._terminating:
            self._terminating = True
            self.order_all(Terminate(self.serial, int(number)))
            self._after(self._services.kill_seconds, self._kill)

    def order_all(self, order: AgentOrder) -> None:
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

    def tell_streams(self, request: Request) -> None:
        if self.launches and self._unstarted and self._logged & Logged.START:
            # The client has seen this adopted run start, and will not ask again.
            self._awaiting_start.append(partial(self.tell_streams, request))
            return
        program = self.order.spec.program
        request.reply(
            {
                "attempt": self.order.attempt,
                "ntasks": self.ntasks,
                "interactive": program.interactive,
                "stdin": bool(self.launches) and not (self._unstarted or program.stdin_path),
            }
        )

    def tell_pids(self, request: Request) -> None:
        if not self.launches:
            request.fail(OSError(errno.ENOENT, "job is inactive"))
        elif self._unstarted:
            self._awaiting_start.append(partial(self.tell_pids, request))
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

    def on_report(self, rank: int, report: AgentReport) -> None:
        if not (launch := self.launches.get(rank)):
            return
        try:
            if not self._aborted:
                self._dispatch(launch, report)
                return
        except Exception as error:
            self.abort(error)
        if isinstance(report, (Finished, LauncherLost)):
            self._drop_launches([rank])

    def _dispatch(self, launch: RemoteLaunch, report: AgentReport) -> None:
        match report:
            case Started():
                self._on_started(launch, report.pids)
            case Exited():
                self._on_exited(launch, report)
            case Finished():
                self._on_finished(launch, report)
            case OutputEvents():
                self._output.store(launch.rank, report)
            case Relay():
                self._output.relay(launch, report)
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
                self._doubt.signalled = launch.signalled = True
            case CutShort():
                self._on_cut_short()
            case Failed():
                self._blame(report.note, report.exit_code)
            case WriteTaken():
                source = self._launch_by_rank[report.source_rank]
                source.channel.relayed(self.serial, report.position)
            case LimitReached():
                self._on_limit_reached(report.expiration, may_wait=self.order.adopted)
            case TimedOut():
                super()._expire()
            case LauncherLost():
                self.node_failed(launch.rank, "its launcher has died", Cause.NODE_LOST)
            case LeftBarrier():
                self._on_left_barrier(launch, report)
            case _:
                unreachable(report)

    @cached_property
    def ranks(self) -> set[int]:
        return {share.rank for share in self.order.shares}

    @cached_property
    def _launch_by_rank(self) -> dict[int, RemoteLaunch]:
        return {launch.rank: launch for launch in self._all_launches}

    def _on_limit_reached(self, expiration: float, may_wait: bool) -> None:
        """The node itself ends tasks that still run. This is for a launch that lingers."""
        if expiration != self._expiration:
            return
        if may_wait:
            again = partial(self._on_limit_reached, expiration, may_wait=not self._in_touch)
            self._after(_CATCH_UP_SECONDS, again)
        else:
            super()._expire()

    @property
    def _in_touch(self) -> bool:
        return all(launch.channel.in_touch for launch in self.launches.values())

    def _on_cut_short(self) -> None:
        self._doubt.cut_short = True
        if not (self._doomed or self._doubt.interruption):
            # An earlier leader gave the order, and did not live to store its reason.
            note = "the job was being ended when its leader stopped"
            self.interrupt(Setback("exec", note, Cause.END), signal.SIGTERM, 0.0)

    def node_failed(self, rank: int, reason: str, cause: Cause) -> None:
        launch = self.launches[rank]
        if not self._doubt.interruption:
            note = f"node failure on {launch.host} (rank {rank}): {reason}"
            self.fail(Setback("node-failure", note, cause))
        self.on_report(rank, Finished(self.serial, _KILLED))

    def _on_hostfile(self, text: str) -> None:
        is_launched = self._all_launches[0].task_ranks
        if not (is_launched or self._doomed or self._doubt.interruption):
            hosts = [launch.host for launch in self._all_launches]
            self._launch_as("the hostfile", lambda: taskmap.from_hostfile(text, hosts, self.ntasks))

    def _on_started(self, launch: RemoteLaunch, pids: list[int]) -> None:
        launch.pids = pids
        self._unstarted -= 1
        if self._unstarted:
            return
        if self._is_news(Logged.START):
            record, now = self._recorder.record(self.key), self._services.module.now()
            record.exec_lines.append(
                logs.tasks_started(now, self._leader, len(self._all_launches), self._taskmap)
            )
            record.events.append(RunStarted())
        if self._first_exit:
            self._log_first_exit(self._first_exit)
        self._end_waits_for_start()

    def _on_barrier(self, launch: RemoteLaunch, values: dict[str, str]) -> None:
        if (last := self._last_barrier) and launch.barriers_passed < last.passed:
            launch.barriers_passed = last.passed
            launch.channel.order(LeaveBarrier(self.serial, last.values))
            return
        if self._first_exit:
            launch.channel.order(LeaveBarrier(self.serial, None))
            return
        barrier = self._barrier = self._barrier or Barrier()
        if not barrier.enter(launch, values):
            self._blame(PMI_TOO_MUCH, 1)
        elif len(barrier.arrived) == len(self._all_launches):
            channels = [launch.channel for launch in self.launches.values()]
            barrier.release(self._services.module, channels, self.serial)
            self._barrier = None

    def _on_left_barrier(self, launch: RemoteLaunch, left: LeftBarrier) -> None:
        """In an adopted run, the nodes that the last leader had not let go yet catch up."""
        launch.barriers_passed = left.passed
        if not self._last_barrier or left.passed > self._last_barrier.passed:
            self._last_barrier, behind, self._barrier = left, self._barrier, None
            for waiting in behind.arrived if behind else ():
                self._on_barrier(waiting, {})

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
        for other in self._all_launches[1:] if launch.rank == self._leader else ():
            other.channel.relayed(self.serial, math.inf)
        self._exit_code = max(self._exit_code, finished.exit_code)
        self._cputime += finished.cputime
        self._maxrss = max(self._maxrss, finished.maxrss)
        if self._input:
            self._input.finished(launch.rank)
        if self._inspection:
            self._inspection.answer(launch.rank, {"tasks": []})
        if not self.launches:
            self._end_waits_for_start()
            self.expire_at(0)
            self._unless_interrupted(self._exit_code, self._conclude)
        elif len(self.launches) == 1 and self._leader in self.launches:
            self.launches[self._leader].channel.order(OthersDone(self.serial))

    # The verdict

    @property
    def may_be_in_doubt(self) -> bool:
        """Whether tasks that have exited may have done so because their allocation is ending."""
        is_suspect = not self.launches or self._exit_code or self._doubt.signalled
        return bool(is_suspect) and not self.finished

    def _unless_interrupted(self, exit_code: int, go_on: Callable[[], None]) -> None:
        """Call ``go_on`` now, or after a moment if this exit code is in doubt."""
        run_seconds = self._services.module.now() - self._began
        if not self._doomed and (seconds := self._doubt.begin(exit_code, run_seconds)):
            self._after(seconds, go_on)
        else:
            go_on()

    def _blame(self, note: str, code: int) -> None:
        """End the job for something that one of its tasks or launches did."""
        if not self._suspicion:
            self._suspicion = note, code or 1
            self._unless_interrupted(code or 1, self._confirm_blame)

    def _confirm_blame(self) -> None:
        if self._suspicion and not (self._doomed or self._doubt.interruption):
            note, self._cause = self._suspicion
            self.fail(Setback("exec", note))

    def _conclude(self) -> None:
        if self.finished:
            return
        self._confirm_blame()
        if interruption := self._doubt.verdict(self._exit_code):
            self.fail(interruption)
        self._finish(
            (self._cause or self._exit_code) << 8,
            logs.output_closing(self._services.module.now(), self.order.spec, self.ntasks),
            (round(self._cputime, 6), self._maxrss),
        )

    # After a fault, the run only waits for its launches to end

    def _end_after_fault(self) -> None:
        self._aborted = True
        self.order_all(Terminate(self.serial, int(signal.SIGKILL)))
        self._give_up_later()
        self._drop_launches([rank for rank, it in self.launches.items() if not it.task_ranks])

    def _drop_launches(self, ranks: list[int]) -> None:
        for rank in ranks:
            if self.launches.pop(rank, None) and self._input:
                self._input.finished(rank)
        if not (self.launches or self.finished):
            self._end_waits_for_start()
            self._finish(_KILLED << 8)

    # Tasks that will not die

    def _kill(self) -> None:
        self.order_all(Terminate(self.serial, int(signal.SIGKILL)))
        self._give_up_later()

    def _give_up_later(self) -> None:
        self._after(kill_timeouts(self._services.module.host.config).give_up, self._give_up)

    def _give_up(self) -> None:
        """The nodes are drained first, so that no other job gets the cores."""
        module, ranks = self._services.module, str(IDset(list(self.launches)))
        if module.host.served and not self._in_touch:
            # Nothing is wrong with a node that has yet to find this leader. It comes, or is lost.
            self._give_up_later()
            return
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
        if self._is_news(Logged.FIRST_EXIT):
            line = eventlog.task_exit_line(self._services.module.now(), *first[1:])
            self._recorder.record(self.key).exec_lines.append(line)

    def _end_launches(self, code: int) -> None:
        for rank in list(self.launches):
            self.on_report(rank, Finished(self.serial, code))

    def _end_waits_for_start(self) -> None:
        while self._awaiting_start:
            self._awaiting_start.pop()()
