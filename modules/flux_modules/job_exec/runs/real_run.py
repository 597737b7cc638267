"""A run with processes: its launches, one on each node, drawn together into one job."""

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
from flux_common.protocol import execution, launcher
from flux_common.protocol.messages import unreachable
from flux_modules.job_exec.channel import RemoteLaunch
from flux_modules.job_exec.runs import logs
from flux_modules.job_exec.runs.doubt import Doubt
from flux_modules.job_exec.runs.early_exits import EarlyExits
from flux_modules.job_exec.runs.gathering import Barrier, PendingInspection
from flux_modules.job_exec.runs.input_queue import InputQueue
from flux_modules.job_exec.runs.output_flow import OutputFlow
from flux_modules.job_exec.runs.run import TIMEOUT, Run, RunServices

_KILLED = SIGNAL_BASE + signal.SIGKILL


class RealRun(Run):
    # These are class attributes because most runs never change them, and there are many runs.
    _exit_code = 0
    #: The exit code of what brought the job down, which outranks those of its victims.
    _cause: int | None = None
    _cputime = 0.0
    _maxrss = 0
    #: For ``shell.task-exit``, which is logged only after ``shell.start``.
    _first_exit: launcher.Exited | None = None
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
    _inspection: PendingInspection | None = None

    def __init__(self, order: execution.StartRun, services: RunServices, serial: int) -> None:
        super().__init__(order, services)
        self.serial = serial
        #: The launches that have not finished, by broker rank.
        self.launches: dict[int, RemoteLaunch] = {}
        self._pid_requests: list[Request] = []
        self._doubt = Doubt(services.has_statedir, order.spec.exec_options.may_run_again)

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
            self.launches[self._leader].channel.order(launcher.ReadHostfile(serial, path))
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
            self.order.spec,
            self._after,
            partial(self.order_all, launcher.Ping(self.serial)),
            self._blame,
        )

    def _launch(self, task_ranks: list[list[int]]) -> None:
        order, base = self.order, self.order.environment
        self._taskmap = taskmap.blocks(task_ranks)
        attempt = order.attempt if order.spec.exec_options.may_run_again else None
        for node, launch in enumerate(self._all_launches):
            share = order.shares[node]
            start = launcher.Start(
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
        self.order_all(launcher.Signal(self.serial, int(number)))

    def explain_signal(self, number: int) -> execution.SignalCause:
        """For an instance that is this job, and has just got that signal."""
        passed, self._passed_signal = self._passed_signal, 0
        if self._terminating or self._doubt.interruption:
            return execution.SignalCause.JOB_ENDING
        return (
            execution.SignalCause.PASSED_ON if passed == number else execution.SignalCause.UNKNOWN
        )

    def _expire(self) -> None:
        is_instances_limit = self._expiration == self._services.deadline()
        if is_instances_limit and self._is_kept:
            self.interrupt(TIMEOUT._replace(cause=execution.Cause.END), signal.SIGTERM, 0.0)
        else:
            super()._expire()

    @property
    def _is_kept(self) -> bool:
        return self._doubt.has_statedir and self._doubt.may_run_again

    def terminate(self, number: int) -> None:
        self._doomed = True
        self._end_tasks(number)

    def interrupt(self, setback: execution.Setback, number: int, delay: float) -> None:
        """Whether that has cost the job its result is known only when the tasks have exited."""
        is_first, self._doubt.interruption = not self._doubt.interruption, setback
        self.expire_at(0)  # Its own time limit must not break off the saving of its work.
        number = signal.SIGTERM if self._is_kept else number
        if not self.launches:
            self._conclude()
        elif is_first:
            self._after(delay, partial(self._end_interrupted_tasks, number))

    def _end_interrupted_tasks(self, number: int) -> None:
        just_passed = (
            self._services.module.now() - self._sigterm_passed_at < execution.SIGTERM_SPREAD_SECONDS
        )
        if not (just_passed or self._doubt.signalled):
            self._end_tasks(number)
            return
        # A second signal could break off the handler that is saving a task's work.
        for launch in self.launches.values():
            if not (just_passed or launch.signalled):
                launch.channel.order(launcher.Terminate(self.serial, int(number)))
        self._after(self._services.kill_seconds, partial(self._end_tasks, number))

    def _end_tasks(self, number: int) -> None:
        if not self.launches:
            self._conclude()
        elif not self._all_launches[0].task_ranks:
            self._end_launches(SIGNAL_BASE + number)
        elif not self._terminating:
            self._terminating = True
            self.order_all(launcher.Terminate(self.serial, int(number)))
            self._after(self._services.kill_seconds, self._kill)

    def order_all(self, order: launcher.LaunchOrder) -> None:
        for launch in self.launches.values():
            launch.channel.order(order)

    def send_input(self, request: Request, data: bytes, end: bool, ranks: str | None) -> None:
        attempt = request.get("attempt", int, self.order.attempt)
        if self._unstarted or self.finished or attempt != self.order.attempt:
            raise OSError(errno.EPIPE, "the job is not running")
        self._input = self._input or InputQueue(
            self.launches, lambda *piece: self.order_all(launcher.SendInput(self.serial, *piece))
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
            self.order_all(launcher.Inspect(self.serial))
        self._inspection.requests.append(request)

    # From the nodes

    def on_report(self, rank: int, report: launcher.Report) -> None:
        if not (launch := self.launches.get(rank)):
            return
        try:
            if not self._aborted:
                self._dispatch(launch, report)
                return
        except Exception as error:
            self.abort(error)
        if isinstance(report, launcher.Finished):
            self._drop_launches([rank])

    def _dispatch(self, launch: RemoteLaunch, report: launcher.Report) -> None:
        match report:
            case launcher.Started():
                self._on_started(launch, report.pids)
            case launcher.Exited():
                self._on_exited(launch, report)
            case launcher.Finished():
                self._on_finished(launch, report)
            case launcher.OutputEvents():
                self._on_output(launch, report)
            case launcher.Relay():
                self._output.relay(launch.rank, report.stream, report.data)
            case launcher.Written():
                self._output.credit(report.source_rank, report.size)
            case launcher.InputTaken():
                if self._input:
                    self._input.took(launch.rank)
            case launcher.EnteredBarrier():
                self._on_barrier(launch, report.values)
            case launcher.HostfileRead():
                self._on_hostfile(report.text)
            case launcher.Inspected():
                if self._inspection:
                    self._inspection.answer(launch.rank, report.state)
            case launcher.Deserted():
                self._early_exits.deserted(launch.host, report.task_rank, report.wait_status)
            case launcher.StillRunning():
                self._early_exits.others_run()
            case launcher.Signalled():
                self._doubt.signalled = launch.signalled = True
            case launcher.CutShort():
                self._doubt.cut_short = True
            case launcher.Failed():
                self._blame(report.note, report.exit_code)
            case _:
                unreachable(report)

    def node_failed(self, rank: int, reason: str, cause: execution.Cause) -> None:
        launch = self.launches[rank]
        if not self._doubt.interruption:
            note = f"node failure on {launch.host} (rank {rank}): {reason}"
            self.fail(execution.Setback("node-failure", note, cause))
        self.on_report(rank, launcher.Finished(self.serial, _KILLED))

    def _on_hostfile(self, text: str) -> None:
        if not (self._doomed or self._doubt.interruption):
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
            record.events.append(execution.RunStarted())
            if self._first_exit:
                self._log_first_exit(self._first_exit)
            self._answer_pid_requests()

    def _on_output(self, launch: RemoteLaunch, events: launcher.OutputEvents) -> None:
        record = self._recorder.record(self.key)
        self._output.store(record, launch.rank, events.lines, events.stream, events.size)

    def _on_barrier(self, launch: RemoteLaunch, values: dict[str, str]) -> None:
        if self._first_exit:
            launch.channel.order(launcher.LeaveBarrier(self.serial, None))
            return
        barrier = self._barrier = self._barrier or Barrier()
        if not barrier.enter(values):
            self._blame(launcher.PMI_TOO_MUCH, 1)
        elif barrier.arrivals == len(self._all_launches):
            channels = [launch.channel for launch in self.launches.values()]
            barrier.release(self._services.module, channels, self.serial)
            self._barrier = None

    def _on_exited(self, launch: RemoteLaunch, exited: launcher.Exited) -> None:
        if first := not self._first_exit:
            self._first_exit = exited
            if not self._unstarted:
                self._log_first_exit(exited)
            if self._barrier:
                self.order_all(launcher.LeaveBarrier(self.serial, None))
        if self.ntasks > 1:
            self._early_exits.exited(launch.host, exited.task_rank, exited.wait_status, first)

    def _on_finished(self, launch: RemoteLaunch, finished: launcher.Finished) -> None:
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
            self.expire_at(0)
            self._unless_interrupted(self._exit_code, self._conclude)
        elif len(self.launches) == 1 and self._leader in self.launches:
            self.launches[self._leader].channel.order(launcher.OthersDone(self.serial))

    # The verdict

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
            self.fail(execution.Setback("exec", note))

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
        self.order_all(launcher.Terminate(self.serial, int(signal.SIGKILL)))
        self._after(kill_timeouts(self._services.module.host.config).give_up, self._give_up)
        self._drop_launches([rank for rank, it in self.launches.items() if not it.task_ranks])

    def _drop_launches(self, ranks: list[int]) -> None:
        for rank in ranks:
            if self.launches.pop(rank, None) and self._input:
                self._input.finished(rank)
        if not (self.launches or self.finished):
            self._answer_pid_requests()
            self._finish(_KILLED << 8)

    # Tasks that will not die

    def _kill(self) -> None:
        self.order_all(launcher.Terminate(self.serial, int(signal.SIGKILL)))
        self._after(kill_timeouts(self._services.module.host.config).give_up, self._give_up)

    def _give_up(self) -> None:
        """The nodes are drained first, so that no other job gets the cores."""
        module, ranks = self._services.module, str(IDset(list(self.launches)))
        reason = f"unkillable processes of job {fluid.f58(self.order.jobid, True)}"

        def end(error: object) -> None:
            if isinstance(error, OSError):
                module.log(syslog.LOG_ERR, f"cannot drain rank {ranks}: {describe(error)}")
            self.order_all(launcher.Abandon(self.serial))
            self._end_launches(_KILLED)

        module.log(syslog.LOG_ERR, f"draining rank {ranks}: {reason}")
        module.call("resource.drain", {"targets": ranks, "reason": reason}, end, end)

    # Details

    def _log_first_exit(self, first: launcher.Exited) -> None:
        line = eventlog.task_exit_line(self._services.module.now(), *first[1:])
        self._recorder.record(self.key).exec_lines.append(line)

    def _end_launches(self, code: int) -> None:
        for rank in list(self.launches):
            self.on_report(rank, launcher.Finished(self.serial, code))

    def _answer_pid_requests(self) -> None:
        while self._pid_requests:
            self.tell_pids(self._pid_requests.pop())
