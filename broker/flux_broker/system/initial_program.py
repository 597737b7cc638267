"""The initial program: what the instance was started to run."""

import asyncio
import errno
import os
import shlex
import shutil
import signal
import sys
import threading
from contextlib import suppress

from flux_broker.system import signals
from flux_broker.system.machine import call_from_thread
from flux_common.errors import describe
from flux_common.formats.exit_status import exit_code
from flux_common.host.leftovers import Tripwire

# How long the program may take to end after it was told to, before it is killed.
_GRACE_SECONDS = 20.0
# How long a SIGTERM that is sent to every process may take to reach the witness after us.
_WITNESS_SECONDS = 0.25
# A program that has lost its broker first gets the time to find that out, and to say so.
_WHEN_ORPHANED = [(3.0, "HUP"), (0.0, "CONT"), (_GRACE_SECONDS, "KILL")]
# A batch system sends TERM to every process, and Linux sends HUP to an orphan that it resumes.
_WAIT = "trap '' TSTP TERM HUP; exec >/dev/null 2>&1; read _"
# The id is looked at every second, so it cannot have passed to another process meanwhile.
_LINGER = 'n={seconds}; while kill -s 0 -- "$0" || exit; [ $((n -= 1)) -ge 0 ]; do sleep 1; done'


def in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


class InitialProgram:
    """An empty command runs an interactive shell. One word is a program's path or a shell line.

    In the foreground of a terminal the program stays in our process group, so that it can read
    and gets Ctrl-C and Ctrl-Z with us. Elsewhere it has its own, and gets signals through us, once.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        command: list[str],
        command_name: str,
        own_group: bool = False,
        ends_with_us: bool = False,
    ) -> None:
        self.started = False
        #: Whether the instance is a job. Its parent then decides how long the program may take.
        self.is_nested = False
        self._loop = loop
        self._command_name = command_name
        self._command = command
        self._own_group = own_group
        self._ends_with_us = ends_with_us
        self._switch: DeadMansSwitch | None = None
        self._witness: SigtermWitness | None = None
        self._sigterm_waits = False
        self._pid = 0
        self._early_signals: list[int] = []
        self._exit_code: asyncio.Future[int] = loop.create_future()

    async def run(self) -> int:
        self.started = True
        self._own_group |= not in_foreground()
        threading.Thread(target=self._spawn_and_wait, name="program", daemon=True).start()
        return await self._exit_code

    def signal(self, number: int, from_keyboard: bool) -> None:
        if from_keyboard and not self._own_group:
            return
        # An interactive shell ignores SIGTERM and SIGINT, and passes SIGHUP on to its jobs.
        ending = number in signals.ENDING
        if ending and not self._command:
            self.send(signal.SIGHUP)
        elif number != signal.SIGTERM or not self._witness:
            self.send(number)
        elif not self._sigterm_waits:
            self._sigterm_waits = True
            self._loop.call_later(_WITNESS_SECONDS, self._send_sigterm, self._witness)
        if ending and not self.is_nested:
            self.kill_after_grace()

    def hang_up(self) -> None:
        self.send(signal.SIGHUP)
        self.kill_after_grace()

    def kill_after_grace(self) -> None:
        self._loop.call_later(_GRACE_SECONDS, self.send, signal.SIGKILL)

    def _send_sigterm(self, witness: "SigtermWitness") -> None:
        """A second SIGTERM would break off a program that is saving its work after the first."""
        self._sigterm_waits = False
        if not witness.has_had_it():
            self.send(signal.SIGTERM)

    def send(self, number: int) -> None:
        if self._exit_code.done():
            return
        if not self._pid:
            self._early_signals.append(number)
        elif self._own_group:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._pid, number)
                if number in signals.ENDING:
                    os.killpg(self._pid, signal.SIGCONT)
        else:
            import psutil  # Slow to import, and seldom needed.

            for process in [top := psutil.Process(self._pid), *top.children(recursive=True)]:
                with suppress(psutil.Error):
                    process.send_signal(number)

    def _spawn_and_wait(self) -> None:
        try:
            pid = self._start()
        except (OSError, ValueError) as error:
            print(f"{self._command_name}: {describe(error)}", file=sys.stderr)
            code = 126 if isinstance(error, PermissionError) else 127
            call_from_thread(self._loop, self._exit_code.set_result, code)
            return
        call_from_thread(self._loop, self._spawned, pid)
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        call_from_thread(self._loop, self._reap)

    def _start(self) -> int:
        words, shell = self._command, os.environ.get("SHELL") or "/bin/sh"
        if not words:
            return self._spawn([shell])
        if len(words) == 1 and not ("/" in words[0] and shutil.which(words[0])):
            return self._spawn([shell, "-c", *words])
        try:
            return self._spawn(words)
        except OSError as error:
            if error.errno == errno.ENOENT and shutil.which(words[0]):
                problem = "its #! line names an interpreter that does not exist"
                raise OSError(errno.ENOENT, f"{words[0]}: {problem}") from None
            if error.errno != errno.ENOEXEC:
                raise
        # The file is a script without a #! line, which only a shell will run.
        line = f"exec {shlex.join(words)}"
        return self._spawn([shell if len(words) == 1 else "/bin/sh", "-c", line])

    def _spawn(self, argv: list[str]) -> int:
        return os.posix_spawnp(
            argv[0],
            argv,
            os.environ,
            setsigmask=(),
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGQUIT),
            setpgroup=0 if self._own_group else os.getpgrp(),
        )

    def _spawned(self, pid: int) -> None:
        self._pid = pid
        for number in self._early_signals:
            self.send(number)
        if self._ends_with_us:
            self._witness = SigtermWitness()
        if self.is_nested and self._own_group:
            # The parent kills only our own group, and then gives our cores to its next job. So
            # this one stays armed, for what the program leaves behind.
            Tripwire(signal.SIGKILL).aim(pid)
        elif self._ends_with_us:
            self._switch = DeadMansSwitch(-pid if self._own_group else pid, _WHEN_ORPHANED)

    def _reap(self) -> None:
        if self._switch:
            self._switch.disarm()
        self._exit_code.set_result(exit_code(os.waitpid(self._pid, 0)[1]))


class SigtermWitness:
    """An idle shell that nobody has a reason to signal, unless every process is being signalled."""

    def __init__(self) -> None:
        theirs, self._held_open = os.pipe()
        self._pid = os.posix_spawn(
            "/bin/sh",
            ["sh", "-c", "trap '' TSTP; exec >/dev/null 2>&1; read _"],
            {},
            file_actions=[(os.POSIX_SPAWN_DUP2, theirs, 0)],
            setpgroup=0,
            setsigmask={signal.SIGTSTP},  # As for the DeadMansSwitch.
            setsigdef={signal.SIGTERM},
        )
        os.close(theirs)

    def has_had_it(self) -> bool:
        end = os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return bool(end and end.si_status == signal.SIGTERM)


class DeadMansSwitch:
    """Ends the initial program when its broker is gone, even if the broker was killed.

    A shell waits for the end of a pipe that only the broker holds open. If the shell is killed as
    well, a tripwire that they both hold kills the program at once.

    ``target`` is a process id, or minus that of a group. Each step is seconds and a signal.
    """

    def __init__(self, target: int, steps: list[tuple[float, str]]) -> None:
        script = _WAIT
        for seconds, name in steps:
            script += f'; {_LINGER.format(seconds=round(seconds))}; kill -s {name} -- "$0"'
        self._tripwire = Tripwire(signal.SIGKILL)
        self._tripwire.aim(-target)
        theirs, self._held_open = os.pipe()
        self._pid = os.posix_spawn(
            "/bin/sh",
            ["sh", "-c", script, str(target)],
            {},
            file_actions=[
                (os.POSIX_SPAWN_DUP2, end, number)
                for end, number in zip((theirs, *self._tripwire.ends), (0, 3, 4), strict=True)
            ],
            setpgroup=0,
            # A Ctrl-Z from before it left our group would stop it where fg cannot resume it,
            # and us with it, since we wait for its exec.
            setsigmask={signal.SIGTSTP, signal.SIGTERM},
        )
        os.close(theirs)

    def disarm(self) -> None:
        self._tripwire.remove()
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
        os.close(self._held_open)
