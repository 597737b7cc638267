"""The signals that a broker takes.

They stay blocked in every thread, and one thread waits for them: only then can we tell a Ctrl-C,
which the terminal has given to the initial program as well, from a signal sent to us alone.
"""

import signal
import threading
from collections.abc import Callable

ENDING = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGALRM}
TAKEN = ENDING | {signal.SIGUSR1, signal.SIGUSR2}

_SI_KERNEL = 0x80
_watchers: list[Callable[[int, bool], None]] = []


def block() -> None:
    """Call before any thread starts, since threads inherit the mask."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Were it ignored, there would be no exit codes.
    # A blocked signal is queued even when it is ignored, so nohup's SIGHUP must stay unblocked.
    ignored = {signal.SIGHUP} if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else set()
    signal.pthread_sigmask(signal.SIG_BLOCK, TAKEN - ignored)


def from_keyboard(info: signal.struct_siginfo) -> bool:
    return info.si_code == _SI_KERNEL and info.si_signo in (signal.SIGINT, signal.SIGQUIT)


def watch(on_signal: Callable[[int, bool], None]) -> None:
    """Call ``on_signal(number, from_keyboard)``, on another thread, for each signal.

    A later call replaces the function, since a second thread would take some of the signals.
    """
    _watchers.append(on_signal)
    if len(_watchers) > 1:
        return

    def wait() -> None:
        while True:
            info = signal.sigwaitinfo(TAKEN)
            _watchers[-1](info.si_signo, from_keyboard(info))

    threading.Thread(target=wait, name="signals", daemon=True).start()
