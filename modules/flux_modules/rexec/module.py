"""Runs commands on this rank, in a launcher of its own so that it outlasts job-exec.

A command is ``{command, cwd, environment, by_line, label}``. Its outcome is ``{status}``,
or ``{error, exit_code}`` if it could not run.

    rexec.run         {token, input, ...command} a stream of {stream, data}, then the outcome. The
                                                 command is killed when the stream is given up.
    rexec.background  {waitable, ...command}     -> {pid} or the outcome. Its output is logged.
    rexec.attach      {token, name}              like run, for a background command's pid or label

The caller chooses the token, and names the command by it while its stream is open:

    rexec.input   {token, data, end}  answers when there is room for more
    rexec.signal  {token, signum}
"""

import asyncio
import errno
import json
import os
import signal
import syslog
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from flux_common.errors import describe, invalid
from flux_common.formats.fields import os_text
from flux_common.formats.jobspec.program import Destination, Program
from flux_common.formats.jobspec.spec import check_environment
from flux_common.module import LATER, Module, Request, request, stream
from flux_common.protocol import launcher as protocol
from flux_common.protocol.wire import dumps, loads
from flux_modules.launcher_process import LauncherProcess

# A note may quote the command, and must still fit in a message.
_MAX_ERROR = 8192


@dataclass(slots=True)
class _Command:
    serial: int
    program: str
    label: str | None
    background: bool
    waitable: bool
    pid: int = 0
    status: int = 0
    outcome: dict[str, Any] | None = None
    #: The request that waits to hear whether a background command has started.
    starter: Request | None = None
    #: What the open stream has yet to send. The launcher's window bounds it.
    unsent: asyncio.Queue[dict[str, Any]] | None = None
    #: Bytes of output that have been passed on, for which the launcher has had no credit yet.
    owed: int = 0
    #: Requests with input, which are answered when the launcher has room for more.
    inputs: deque[Request] = field(default_factory=deque)
    #: Input that came before the command had started.
    early_input: list[tuple[bytes, bool]] = field(default_factory=list)


class Rexec(Module):
    _launcher: LauncherProcess | None = None

    async def start(self, args: list[str]) -> None:
        await super().start(args)
        self._by_token: dict[int, _Command] = {}
        self._by_serial: dict[int, _Command] = {}
        self._last_serial = 0

    async def stop(self) -> None:
        if self._launcher:
            await self._launcher.stop()

    def stats(self) -> dict[str, Any]:
        return {"commands": len(self._by_serial)}

    # The launcher

    def _order(self, order: protocol.Order) -> None:
        if self._launcher:
            self._launcher.send(dumps([protocol.ORDERS.pack(order)]))

    def _launch(self, request: Request, background: bool) -> _Command:
        program, environment = _parse_command(request, self.host.attrs["local-uri"])
        label = request.get("label", str, None)
        waitable = request.get("waitable", bool, False)
        has_input = request.get("input", bool, False)
        if label and any(other.label == label for other in self._by_serial.values()):
            raise OSError(errno.EEXIST, f"the label {label} is in use")
        self._launcher = self._launcher or LauncherProcess(self, self._on_reports, self._on_death)
        self._last_serial = serial = self._last_serial + 1
        command = _Command(serial, program.command[0], label, background, waitable)
        self._order(protocol.Start(serial, program.encode(), None, environment))
        self._by_serial[serial] = command
        if not has_input:
            command.early_input.append((b"", True))
        return command

    def _on_reports(self, reports: bytes) -> None:
        for report in map(protocol.REPORTS.unpack, loads(reports)):
            command = self._by_serial.get(report.serial)
            if command and not command.outcome:
                try:
                    self._on_report(command, report)
                except Exception as error:
                    self._fail(command, f"rexec cannot go on with this: {describe(error)}", 1)

    def _on_report(self, command: _Command, report: protocol.Report) -> None:
        match report:
            case protocol.Started(pids=[pid]):
                command.pid = pid
                while command.early_input:
                    data, end = command.early_input.pop(0)
                    self._order(protocol.SendInput(command.serial, data, end, None))
                if command.starter:
                    command.starter.reply({"pid": pid})
            case protocol.InputTaken() if command.inputs:
                command.inputs.popleft().reply()
            case protocol.Relay(stream=which, data=data):
                self._on_output(command, which, data)
            case protocol.OutputEvents(lines=lines, stream=""):
                self._on_remarks(command, lines)
            case protocol.Exited(wait_status=status):
                command.status = status
            case protocol.Failed(note=note, exit_code=exit_code):
                self._fail(command, note, exit_code)
            case protocol.Finished(exit_code=exit_code):
                self._end(command, {"status": command.status or exit_code << 8})

    def _fail(self, command: _Command, note: str, exit_code: int) -> None:
        self._order(protocol.Terminate(command.serial, int(signal.SIGKILL)))
        if not command.outcome:
            self._end(command, {"error": note[:_MAX_ERROR], "exit_code": exit_code})

    def _on_death(self) -> None:
        self._launcher = None
        for command in [c for c in self._by_serial.values() if not c.outcome]:
            self._end(command, {"error": "the launcher has died", "exit_code": 1})

    def _on_output(self, command: _Command, which: str, data: bytes) -> None:
        if command.background:
            level = syslog.LOG_INFO if which == "stdout" else syslog.LOG_ERR
            for line in data.decode(errors="replace").splitlines():
                self.log(level, f"{command.label or command.program}[{command.pid}]: {line}")
        if command.unsent:
            command.unsent.put_nowait({"stream": which, "data": data})
        else:
            self._give_credit(command, len(data))

    def _on_remarks(self, command: _Command, lines: bytes) -> None:
        """What the launcher logs for a job, such as a missing directory, is a stream of its own."""
        for event in map(json.loads, lines.splitlines()):
            if event["name"] == "log":
                self._on_output(command, "remark", os.fsencode(event["context"]["message"] + "\n"))

    def _give_credit(self, command: _Command, size: int) -> None:
        command.owed += size
        if command.owed >= protocol.CREDIT_STEP:
            self._order(protocol.Credit(command.serial, command.owed))
            command.owed = 0

    def _end(self, command: _Command, outcome: dict[str, Any]) -> None:
        command.outcome = outcome
        while command.inputs:
            command.inputs.popleft().reply()
        if command.starter:
            command.starter.reply(outcome)
        if command.unsent:
            command.unsent.put_nowait(outcome)
        if command.unsent or not (command.waitable and command.pid):
            del self._by_serial[command.serial]

    # Requests

    @stream("rexec.run")
    def _run(self, request: Request) -> None:
        token = self._new_token(request)
        self._open_stream(request, token, self._launch(request, background=False))

    @request("rexec.background")
    def _background(self, request: Request) -> Any:
        self._launch(request, background=True).starter = request
        return LATER

    @stream("rexec.attach")
    def _attach(self, request: Request) -> None:
        token, name = self._new_token(request), request.get("name", str)
        for command in self._by_serial.values():
            if command.background and name in (command.label, str(command.pid)):
                if command.unsent:
                    raise OSError(errno.EBUSY, "another client is attached to it")
                self._open_stream(request, token, command)
                return
        raise OSError(errno.ESRCH, "no background process has that pid or label")

    def _new_token(self, request: Request) -> int:
        if (token := request.get("token", int)) in self._by_token:
            raise OSError(errno.EEXIST, "that token is in use")
        return token

    def _open_stream(self, request: Request, token: int, command: _Command) -> None:
        """The token is known at once, since input may follow in the same packet."""
        self._by_token[token] = command
        unsent = command.unsent = asyncio.Queue()
        if command.outcome:
            self._end(command, command.outcome)

        async def send() -> None:
            try:
                while "data" in (response := await unsent.get()):
                    request.reply(response)
                    self._give_credit(command, len(response["data"]))
                    await request.wait_for_credit()
                request.reply(response)
                request.end()
            except Exception as error:
                request.fail(OSError(errno.EIO, f"cannot pass output on: {describe(error)}"))

        def close(_: object) -> None:
            del self._by_token[token]
            command.unsent = None
            while not unsent.empty():
                self._give_credit(command, len(unsent.get_nowait().get("data", b"")))
            if not (command.background or command.outcome):
                self._order(protocol.Terminate(command.serial, int(signal.SIGKILL)))

        sender = self.spawn(send())
        sender.add_done_callback(close)
        request.on_cancel = sender.cancel

    @request("rexec.input")
    def _input(self, request: Request) -> Any:
        command, end = self._command(request), request.get("end", bool, False)
        data = request.get("data", bytes, b"")
        if command.pid:
            self._order(protocol.SendInput(command.serial, data, end, None))
        else:
            command.early_input.append((data, end))
        command.inputs.append(request)
        return LATER

    @request("rexec.signal")
    def _signal(self, request: Request) -> None:
        if not 0 < (number := request.get("signum", int)) < signal.NSIG:
            raise invalid(f"{number} is not a signal")
        command = self._command(request)
        kind = protocol.Signal if command.pid else protocol.Terminate
        self._order(kind(command.serial, number))

    def _command(self, request: Request) -> _Command:
        command = self._by_token.get(request.get("token", int))
        if not command or command.outcome:
            raise OSError(errno.ESRCH, "the command has ended")
        return command


def _parse_command(request: Request, uri: str) -> tuple[Program, dict[str, str | None]]:
    words = [os_text(word, "each word of the command") for word in request.get("command", list)]
    if not words:
        raise invalid("the command is empty")
    environment = request.get("environment", dict) | {"FLUX_URI": uri}
    check_environment(environment)
    cwd = os_text(request.get("cwd", str, ""), "the directory")
    to = Destination(by_line=request.get("by_line", bool, False))
    return Program(words, cwd=cwd, stdout=to, stderr=to), environment
