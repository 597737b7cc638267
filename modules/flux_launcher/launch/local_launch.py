"""One launch: a job's tasks on this node, from their start to the report that they are finished.

A launch is finished when its tasks have exited and their output has ended and been written. Then
whatever they left running in their process groups is killed, since the cores go to another job.

All that is done for a launch runs through its ``GuardedLoop``, so a fault ends that launch alone.
"""

import os
import signal
import syslog
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from flux_common.errors import describe
from flux_common.formats.exit_status import SIGNAL_BASE, exit_code
from flux_common.formats.idset import IDset
from flux_common.protocol.launcher import (
    CutShort,
    Deserted,
    Exited,
    Failed,
    Finished,
    Inspected,
    Launch,
    Report,
    Signalled,
    Started,
    StillRunning,
    Written,
)
from flux_launcher.launch.starter import Starter, StartError, Task
from flux_launcher.launch.task_context import Setting
from flux_launcher.reporter import fault_note
from flux_launcher.state import Node
from flux_launcher.streams.input import Input
from flux_launcher.streams.output import Output
from flux_launcher.streams.pmi import Pmi
from flux_launcher.streams.streams import Streams, close_if_silent
from flux_launcher.system.loop import GuardedLoop, Work
from flux_launcher.system.processes import kill_before_exec, signal_group

# A job that lasts longer may have led some other process into its temporary directory, as with
# flux exec, and a new directory costs little beside it.
_MAX_SECONDS_TO_REUSE_TMPDIR = 0.1


class Shell:
    _running = 0
    _starting = True
    _exit_code = 0
    _cputime = 0.0
    _maxrss = 0
    _worst_reported = -1
    _deserted = False
    _killed = False
    _aborted = False
    _tidying = False
    _finished = False
    #: None for as long as nothing needs them, which for a short, silent job is all its life.
    _streams: Streams | None = None

    def __init__(self, node: Node, serial: int, launch: Launch) -> None:
        self._node = node
        self._serial = serial
        self._launch = launch
        self.loop = GuardedLoop(node.loop, self._on_fault)
        self.began = time.monotonic()
        self.setting = Setting(node, launch)
        self._starter = Starter(node, launch, self.setting)
        self.tasks: list[Task] = []
        #: Signals that came while tasks were still being started, which the later ones get too.
        self._signals: list[int] = []
        #: Other nodes' output, while our files are not open yet.
        self._early_writes: list[Callable[[], None]] = []
        leads = launch.nnodes > 1 and launch.node == 0
        self._awaits_others = leads and (
            launch.program.stdout.shared or launch.program.stderr.shared
        )
        node.limits.follow(launch.program.rlimits)
        node.limits.in_use += 1
        self.loop.blocking(self._prepare)

    @property
    def streams(self) -> Streams:
        return self._streams or self._open_streams()

    def _open_streams(self) -> Streams:
        node, serial, launch = self._node, self._serial, self._launch
        self._streams = Streams(
            Output(
                node, self.loop, serial, launch.nnodes, self._finish_if_done, self._write_failed
            ),
            Input(node, self.loop, serial),
            Pmi(node, self.loop, serial, launch, self.setting.job_name, self.fail),
        )
        for task in self.tasks:
            self._connect(task)
        return self._streams

    # Orders

    def signal(self, number: int) -> None:
        if self._starting:
            self._signals.append(number)
        for task in self.tasks:
            signal_group(task.pid, task.status is not None, number)

    def terminate(self, number: int) -> None:
        self._starter.given_up = True
        if self._running or self._starting:
            self._report(CutShort(self._serial))
        self._killed |= number == signal.SIGKILL
        self.signal(number)
        if self._starting:
            self._exit_code = max(self._exit_code, SIGNAL_BASE + number)
            if self._starter.spawning:
                kill_before_exec(self._starter.spawning)
            else:
                self._finish()
        self._finish_if_done()

    def write(self, rank: int, stream: str, data: bytes) -> None:
        def written(size: int) -> None:
            self._report(Written(self._serial, rank, size))

        if self._starting:
            self._early_writes.append(partial(self.write, rank, stream, data))
            return
        path = self.setting.render(getattr(self._launch.program, stream).path, 0)
        if path in self._starter.files and not self._tidying:
            self.streams.output.write(self._starter.files[path], data, written)
        else:
            written(len(data))

    def others_done(self) -> None:
        self._awaits_others = False
        self._finish_if_done()

    def ping(self) -> None:
        if self._running or self._starting:
            self._report(StillRunning(self._serial))

    def note_sigterm(self) -> None:
        if self._running:
            self._report(Signalled(self._serial))

    def abandon(self) -> None:
        self.streams.output.abandon()
        self._finish()

    def inspect(self) -> None:
        in_barrier = set(self.streams.pmi.in_barrier())
        tasks = [(task.rank, task.pid, task.status, task.rank in in_barrier) for task in self.tasks]
        step = self._step()

        def look() -> None:
            state: dict[str, Any]
            try:
                from flux_launcher.system import inspection  # psutil is slow to import.

                state = {"step": step, "tasks": inspection.describe_tasks(tasks)}
            except Exception as error:
                state = {"step": step, "tasks": [], "error": describe(error)}
            self.loop.post(self._inspected, state)

        self.loop.blocking(look)

    def _inspected(self, state: dict[str, Any]) -> None:
        """Silence is measured last, or a task could be seen past a write that is not counted."""
        self.streams.output.read_waiting()
        for described in state["tasks"]:
            heard = self.streams.output.last_heard.get(described["rank"])
            described["silent"] = heard and time.time() - heard
        self._report(Inspected(self._serial, state))

    def _step(self) -> tuple[str, str] | None:
        """What holds the launch up, other than its tasks, and on which path."""
        files = ", ".join(list(self._starter.files))
        if self._starting:
            return self._starter.step
        if self._tidying:
            return ("closing", files) if files else ("removing", self.setting.tmpdir)
        if self.streams.output.writing:
            return "writing to", files
        if self.streams.output.paused:
            return "waiting for output to be stored", ""
        if behind := self.streams.input.laggards():
            return f"more input waits until task {IDset(behind)} reads what it has been sent", ""
        if not self._running and not self.streams.output.done:
            return "waiting for processes left by the tasks to close their output", ""
        return None

    # Starting

    def _prepare(self) -> Work | None:
        return None if self._attempt(self._starter.prepare) else self._start

    def _start(self) -> None:
        post = self.loop.post
        if not self._attempt(self._starter.run, lambda task: post(self._adopt, task)):
            post(self._started, None)

    def _attempt(self, step: Callable[..., None], *arguments: object) -> StartError | None:
        """A step of the start, which ends if the step fails."""
        try:
            step(*arguments)
            return None
        except StartError as error:
            failure = error
        except Exception as error:
            failure = StartError(f"start failed: {describe(error)}")
        self.loop.post(self._started, failure)
        return failure

    def _adopt(self, task: Task) -> None:
        self.tasks.append(task)
        self._running += 1
        plain = self._launch.ntasks == 1 and not task.pipes[0].terminal and not self._streams
        call = self.loop.call
        if not (plain and self._node.rush.put_off(partial(call, self._connect, task))):
            call(self._connect, task)
        self._node.children.claim(task.pid, task.exits_before, partial(call, self._exited, task))
        for number in self._signals:
            signal_group(task.pid, task.status is not None, number)

    def _connect(self, task: Task) -> None:
        if self._streams and not task.connected:
            self._streams.connect(task)
        elif not task.connected:
            self._open_streams()

    def _started(self, failure: StartError | None) -> None:
        self._starting = False
        self._node.limits.in_use -= 1
        for level, message in self._starter.messages:
            self._log(level, message)
        if self._starter.files and not failure:
            self.streams.log_redirects(self._launch, self.setting)
        self._report(Started(self._serial, [task.pid for task in self.tasks]))
        if failure:
            self.fail(failure.note, failure.exit_code)
        while self._early_writes:
            self._early_writes.pop(0)()
        self._finish_if_done()

    # Running

    def _report(self, report: Report) -> None:
        if not self._finished:
            self._node.reports.append(report)

    def _log(self, level: int, message: str) -> None:
        self.streams.output.log(
            "log", {"rank": self._launch.node, "level": level, "message": message}
        )

    def fail(self, note: str, code: int = 1) -> None:
        self._exit_code = max(self._exit_code, code)
        self._report(Failed(self._serial, note, code))

    def _write_failed(self, file: int, error: OSError) -> None:
        path = next(path for path, each in list(self._starter.files.items()) if each == file)
        self.fail(f"error writing output file {path!r}: {error.strerror}")

    def _exited(self, task: Task, status: int, cputime: float, maxrss: int) -> None:
        task.status = status
        self._running -= 1
        self._node.tripwires.task_exited(task.pid)
        self._cputime += cputime
        self._maxrss = max(self._maxrss, maxrss)
        if not task.connected:
            close_if_silent(task)
            self._connect(task)
        deserts = self._streams and self._streams.task_exited(task)
        if deserts and self._launch.ntasks > 1 and not self._deserted:
            self._deserted = True
            self._report(Deserted(self._serial, task.rank, status))
        if self._launch.program.verbose:
            self._log(syslog.LOG_DEBUG, f"task {task.rank} has exited with status {status}")
        self._exit_code = max(self._exit_code, exit_code(status))
        if bool(status) > self._worst_reported:
            self._worst_reported = bool(status)
            self._report(Exited(self._serial, task.rank, task.local_id, task.pid, status))
        self._node.limits.endings += 1
        self._finish_if_done()

    # Faults

    def _on_fault(self, error: Exception) -> None:
        if not self._aborted:
            self.fail(fault_note(error))
        self.abort()

    def abort(self) -> None:
        """End a launch whose state cannot be trusted. It finishes once its tasks have exited."""
        self._aborted = self._killed = self._starter.given_up = True
        self._exit_code = max(self._exit_code, 1)
        self.signal(signal.SIGKILL)
        if self._starting and self._starter.spawning:
            kill_before_exec(self._starter.spawning)
        with suppress(Exception):
            if self._streams:
                self._streams.discard(self.tasks)
        try:
            self._finish_if_done()
        except Exception:
            if not (self._starting or self._tidying):
                self._tidying = True
                self.loop.blocking(self._close_files)
            self._finish()

    # Finishing

    def _finish_if_done(self) -> None:
        if self._running:
            return
        if self._killed:
            self.streams.output.abandon()
        if not (self._starting or self._tidying) and (
            not self._streams or self._streams.output.done
        ):
            if not self._awaits_others or self._killed:
                self._tidy()
        elif self._killed:
            # A thread is stuck, in a launch, a write or a close. It tidies up if it returns.
            self._finish()

    def _tidy(self) -> None:
        self._tidying = True
        # A bare command may start a daemon, which then lasts as long as the launcher.
        if self._launch.jobid is not None or self._killed:
            for task in self.tasks:
                signal_group(task.pid, True)
        node, tmpdir = self._node, self.setting.tmpdir
        if not (self._starter.files or self._tmpdir_may_be_held()) and node.tmpdirs.put_away(
            tmpdir
        ):
            if not node.rush.put_off(hide := partial(node.tmpdirs.hide, tmpdir)):
                hide()
            node.rush.note_exit(silent=not (self._streams and self._streams.output.last_heard))
            self._finish()
        else:
            self.loop.blocking(self._close_files)

    def _tmpdir_may_be_held(self) -> bool:
        return bool(self.setting.tmpdir) and (
            time.monotonic() - self.began > _MAX_SECONDS_TO_REUSE_TMPDIR
            or self._node.children.may_have_orphans(self.began)
        )

    def _close_files(self) -> None:
        post = self.loop.post
        for descriptor in self._starter.files.values():
            try:
                os.close(descriptor)
            except OSError as error:
                # NFS reports a full disk or quota only now.
                post(self._write_failed, descriptor, error)
        self._node.tmpdirs.remove(self.setting.tmpdir)
        post(self._finish)

    def _finish(self) -> None:
        if not self._finished:
            self._report(Finished(self._serial, self._exit_code, self._cputime, self._maxrss))
            self._finished = True
            self._awaits_others = False
            self._signals.append(signal.SIGKILL)
            del self._node.launches[self._serial]
            if not (self._streams or self._starting or self._running):
                self.loop.release()
            self._node.limits.endings += 1
