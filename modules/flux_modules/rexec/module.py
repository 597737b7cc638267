"""Runs commands on this rank, in a launcher of its own so that it outlasts job-exec.

``rexec.run {token, command, cwd, environment}`` is a stream of ``{pid}``, then ``{stream, data}``,
then ``{status}`` or ``{error, exit_code}``. The command is killed when the stream is given up.
The caller chooses the token, and names the command by it:

    rexec.input   {token, data, end}  answers when there is room for more
    rexec.signal  {token, signum}
"""

import asyncio
import errno
import signal
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from flux._errors import invalid
from flux._jobs.fields import os_text
from flux._jobs.program import Destination, Program
from flux._jobs.spec import check_environment
from flux._module import LATER, Module, Request, request, stream
from flux._wire import dumps, loads
from flux_modules._launcher.client import LauncherProcess
from flux_modules._launcher.protocol import CREDIT_STEP, Launch


@dataclass(slots=True)
class _Command:
    serial: int
    #: The launcher's window bounds this.
    reports: asyncio.Queue[list[Any]] = field(default_factory=asyncio.Queue)
    inputs: deque[Request] = field(default_factory=deque)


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
        return {"commands": len(self._by_token)}

    def _order(self, *order: Any) -> None:
        if self._launcher:
            self._launcher.send(dumps([order]))

    def _on_reports(self, reports: bytes) -> None:
        for name, serial, *details in loads(reports):
            if not (command := self._by_serial.get(serial)):
                continue
            if name == "took":
                command.inputs.popleft().reply()
            else:
                command.reports.put_nowait([name, *details])

    def _on_death(self) -> None:
        self._launcher = None
        for command in self._by_serial.values():
            command.reports.put_nowait(["exception", "the launcher has died", 1])

    @stream("rexec.run")
    async def _run(self, request: Request) -> AsyncIterator[dict[str, Any]]:
        token, launch = request.get("token", int), _parse_launch(request)
        if token in self._by_token:
            raise OSError(errno.EEXIST, "that token is in use")
        self._launcher = self._launcher or LauncherProcess(self, self._on_reports, self._on_death)
        self._last_serial = serial = self._last_serial + 1
        self._order("start", serial, launch.to_wire(launch.program.encode()))
        command = self._by_token[token] = self._by_serial[serial] = _Command(serial)
        owed = status = 0
        try:
            while True:
                match await command.reports.get():
                    case ["started", [pid]]:
                        yield {"pid": pid}
                    case ["relay", name, data]:
                        yield {"stream": name, "data": data}
                        if (owed := owed + len(data)) >= CREDIT_STEP:
                            self._order("credit", serial, owed)
                            owed = 0
                    case ["exited", _, _, _, status]:
                        pass
                    case ["exception", note, exit_code]:
                        yield {"error": note, "exit_code": exit_code}
                        return
                    case ["finished", _]:
                        yield {"status": status}
                        return
        finally:
            del self._by_token[token], self._by_serial[serial]
            self._order("terminate", serial, int(signal.SIGKILL))
            for waiting in command.inputs:
                waiting.reply()

    def _command(self, request: Request) -> _Command:
        if command := self._by_token.get(request.get("token", int)):
            return command
        raise OSError(errno.ESRCH, "the command has ended")

    @request("rexec.input")
    def _input(self, request: Request) -> Any:
        command, end = self._command(request), request.get("end", bool, False)
        self._order("input", command.serial, request.get("data", bytes, b""), end, None)
        command.inputs.append(request)
        return LATER

    @request("rexec.signal")
    def _signal(self, request: Request) -> None:
        if not 0 < (number := request.get("signum", int)) < signal.NSIG:
            raise invalid(f"{number} is not a signal")
        self._order("signal", self._command(request).serial, number)


def _parse_launch(request: Request) -> Launch:
    words = [os_text(word, "each word of the command") for word in request.get("command", list)]
    if not words:
        raise invalid("the command is empty")
    environment = request.get("environment", dict)
    check_environment(environment)
    cwd = os_text(request.get("cwd", str, ""), "the directory")
    to = Destination(by_line=request.get("by_line", bool, False))
    return Launch(Program(words, cwd=cwd, stdout=to, stderr=to), None, environment)
