"""Ends the initial program when its broker is gone, even if SIGKILL gave the broker no say.

A shell waits for the end of a pipe that only the broker holds open. If the shell is killed as
well, a tripwire that they both hold kills the program at once.
"""

import os
import signal

from flux_common.host.leftovers import Tripwire

# A batch system sends TERM to every process, and Linux sends HUP to an orphan that it resumes.
_WAIT = "trap '' TSTP TERM HUP; exec >/dev/null 2>&1; read _"
# The id is looked at every second, so it cannot have passed to another process meanwhile.
_LINGER = 'n={seconds}; while kill -s 0 -- "$0" || exit; [ $((n -= 1)) -ge 0 ]; do sleep 1; done'


def _signal_after(seconds: float, name: str) -> str:
    return f'{_LINGER.format(seconds=round(seconds))}; kill -s {name} -- "$0"'


class DeadMansSwitch:
    """``target`` is a process id, or minus that of a group. Each step is seconds and a signal."""

    def __init__(self, target: int, steps: list[tuple[float, str]]) -> None:
        script = "; ".join([_WAIT, *(_signal_after(*step) for step in steps)])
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
