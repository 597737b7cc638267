"""A run with processes: its launches, one on each node, drawn together into one job."""

import errno
import os
import signal
import syslog
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from flux._jobs import eventlog, taskmap
from flux._module import Request
from flux_modules._launcher.protocol import CREDIT_STEP, Launch
from flux_modules.job_exec.channel import Channel
from flux_modules.job_exec.run import Order, Run, Surroundings

_KILLED = 128 + signal.SIGKILL


@dataclass(slots=True)
class _Part:
    """The launch on one node."""

    host: str
    channel: Channel
    task_ranks: list[int]
    pids: list[int] | None = None
    credit_owed: int = 0
    inputs_taken: int = 0


@dataclass(slots=True)
class _Barrier:
    ranks: set[int] = field(default_factory=set)
    values: dict[str, str] = field(default_factory=dict)


class RealRun(Run):
    def __init__(self, order: Order, around: Surroundings, serial: int) -> None:
        super().__init__(order, around)
        spec, shares = order.spec, order.shares
        counts = taskmap.task_counts(shares, spec.conduct.tasks_per)
        task_ranks = taskmap.assign(counts, spec.conduct.stride)
        self.serial = serial
        self._taskmap = taskmap.blocks(task_ranks)
        self._ntasks = sum(counts)
        #: The launches that have not finished, by broker rank.
        self.parts = {
            share.rank: _Part(share.host, around.channel_to(share.rank), ranks)
            for share, ranks in zip(shares, task_ranks, strict=True)
            if ranks
        }
        self._all_parts = list(self.parts.values())
        self._leader = shares[0].rank
        self._unstarted = len(self.parts)
        self._exit_code = 0
        #: The exit code of what brought the job down, which outranks those of its victims.
        self._cause: int | None = None
        self._task_exited = False
        self._barrier = _Barrier()
        self._inputs: deque[Request] = deque()
        self._inputs_answered = 0
        self._pid_requests: list[Request] = []
        self._log_header()
        for node, (share, part) in enumerate(zip(shares, self._all_parts, strict=False)):
            base = order.environment
            launch = Launch(
                spec.program,
                None if base is None else part.channel.environment_slot(base),
                order.overrides,
                *(order.jobid, node, len(self.parts), self._ntasks, tuple(part.task_ranks)),
                *(share.cores, share.gpus, tuple(self._taskmap)),
            )
            part.channel.order("start", serial, launch.to_wire(spec.program_data))

    # From the job manager, and from users

    def signal(self, number: int) -> None:
        self._order_all("signal", int(number))

    def terminate(self, number: int) -> None:
        self._doomed = True
        if not self.finished:
            self._order_all("terminate", int(number))
            self._timers.append(
                self._around.module.after(
                    self._around.kill_seconds, partial(self.terminate, signal.SIGKILL)
                )
            )

    def send_input(self, request: Request, data: bytes, end: bool, ranks: str | None) -> None:
        if self._unstarted or self.finished:
            raise OSError(errno.EPIPE, "the job is not running")
        self._inputs.append(request)
        self._order_all("input", data, end, ranks)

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

    # From the nodes

    def on_report(self, rank: int, name: str, details: list[Any]) -> None:
        if part := self.parts.get(rank):
            getattr(self, f"_on_{name}")(rank, part, *details)

    def node_failed(self, rank: int, reason: str) -> None:
        part = self.parts[rank]
        self.fail(f"node failure on {part.host} (rank {rank}): {reason}", "node-failure")
        self._on_finished(rank, part, _KILLED)

    def _on_started(self, _: int, part: _Part, pids: list[int]) -> None:
        part.pids = pids
        self._unstarted -= 1
        if not self._unstarted:
            log, size = partial(self._recorder.log, self.key), len(self._all_parts)
            log("shell.init", {"leader-rank": self._leader, "size": size})
            log("shell.start", {"taskmap": {"version": 1, "map": self._taskmap}})
            self._post("start")
            self._answer_pid_requests()

    def _on_output(self, rank: int, _: _Part, lines: bytes) -> None:
        record = self._recorder.record(self.key)
        record.output.append(lines)
        record.on_stored.append(partial(self._credit, rank, len(lines)))

    def _on_relay(self, rank: int, _: _Part, stream: str, data: bytes) -> None:
        if leader := self.parts.get(self._leader):
            leader.channel.order("write", self.serial, rank, stream, data)
        else:
            self._credit(rank, len(data))

    def _on_written(self, _: int, __: _Part, source: int, size: int) -> None:
        self._credit(source, size)

    def _on_took(self, _: int, part: _Part) -> None:
        part.inputs_taken += 1
        self._answer_inputs()

    def _on_barrier(self, rank: int, part: _Part, values: dict[str, str]) -> None:
        if self._task_exited:
            part.channel.order("barrier", self.serial, None)
            return
        self._barrier.ranks.add(rank)
        self._barrier.values |= values
        if len(self._barrier.ranks) == len(self._all_parts):
            self._order_all("barrier", self._barrier.values)
            self._barrier = _Barrier()

    def _on_exited(
        self, _: int, part: _Part, task_rank: int, local_id: int, pid: int, status: int
    ) -> None:
        conduct, code = self.order.spec.conduct, os.waitstatus_to_exitcode(status)
        exit_code = code if code >= 0 else 128 - code
        if not self._task_exited:
            self._task_exited = True
            task = {"localid": local_id, "rank": task_rank, "state": "Exited", "pid": pid}
            end = {"wait_status": status, "signaled": max(-code, 0), "exitcode": exit_code}
            self._recorder.log(self.key, "shell.task-exit", task | end)
            if self._barrier.ranks:
                self._order_all("barrier", None)
        elif not conduct.exit_on_error:
            return
        if self._ntasks > 1:
            how = f"Exit {code}" if code >= 0 else signal.strsignal(-code)
            who = f"{self.order.spec.program.name}: task rank {task_rank} on host {part.host}"
            if code and conduct.exit_on_error:
                self._blame(f"{who} failed ({how}) and exit-on-error is set", exit_code)
            elif conduct.exit_timeout:
                note = (
                    f"{who} exited ({how}) and exit-timeout={conduct.exit_timeout:g}s has expired"
                )
                self._after(conduct.exit_timeout, partial(self._blame, note, exit_code))

    def _on_exception(self, _: int, __: _Part, note: str, exit_code: int) -> None:
        self._blame(note, exit_code)

    def _on_finished(self, rank: int, _: _Part, exit_code: int) -> None:
        del self.parts[rank]
        self._exit_code = max(self._exit_code, exit_code)
        self._answer_inputs()
        if not self.parts:
            self._log_end_of_output()
            self._finish((self._cause or self._exit_code) << 8)
            self._answer_pid_requests()
        elif len(self.parts) == 1 and self._leader in self.parts:
            self.parts[self._leader].channel.order("others-done", self.serial)

    # Details

    def _order_all(self, name: str, *details: Any) -> None:
        for part in self.parts.values():
            part.channel.order(name, self.serial, *details)

    def _blame(self, note: str, exit_code: int) -> None:
        if not self._doomed:
            self._cause = exit_code or 1
            self.fail(note)

    def _credit(self, rank: int, size: int) -> None:
        if part := self.parts.get(rank):
            part.credit_owed += size
            if part.credit_owed >= CREDIT_STEP:
                part.channel.order("credit", self.serial, part.credit_owed)
                part.credit_owed = 0

    def _answer_inputs(self) -> None:
        while self._inputs and all(
            part.inputs_taken > self._inputs_answered for part in self.parts.values()
        ):
            self._inputs_answered += 1
            self._inputs.popleft().reply()

    def _answer_pid_requests(self) -> None:
        while self._pid_requests:
            self.tell_pids(self._pid_requests.pop())

    def _log_header(self) -> None:
        now, counts = (
            self._around.module.now(),
            f'{{"stdout":{self._ntasks},"stderr":{self._ntasks}}}',
        )
        text = (
            f'{{"timestamp":{now:.6f},"name":"header","context":{{"version":1,'
            f'"encoding":{{"stdout":"UTF-8","stderr":"UTF-8"}},"count":{counts},"options":{{}}}}}}\n'
        )
        for option in self.order.spec.conduct.ignored_options:
            message = f"the shell option {option} is not known, and has no effect"
            text += eventlog.line(now, "log", {"level": syslog.LOG_WARNING, "message": message})
        self._recorder.record(self.key, urgent=False).output.append(text.encode())

    def _log_end_of_output(self) -> None:
        now, ranks = self._around.module.now(), f"0-{self._ntasks - 1}" if self._ntasks > 1 else "0"
        program = self.order.spec.program
        text = "".join(
            eventlog.line(now, "data", {"stream": stream, "rank": ranks, "eof": True})
            for stream, to in (("stdout", program.stdout), ("stderr", program.stderr))
            if not to.path
        )
        self._recorder.record(self.key).output.append(text.encode())
