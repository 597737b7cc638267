"""The process that runs a user's module. ``user_module`` is the broker's side of it.

The module is an ordinary client. Beside that connection, a control socket carries ``messages``.
"""

import importlib.util
import os
import select
import signal
import socket
import sys
import syslog
import traceback
from collections.abc import Callable
from contextlib import suppress

from flux.brokermod import resolve_entry_point
from flux.core.handle import Flux
from flux.message import Message
from flux_broker.loading.messages import REPORTS, Ended, Load, ModuleReport, Running, Started
from flux_common.constants import FLUX_MSGTYPE_REQUEST, FLUX_POLLIN
from flux_common.errors import describe
from flux_common.host.leftovers import Tripwire, signal_at_parents_death
from flux_common.protocol.messages import decoded
from flux_common.protocol.wire import FrameReader, frame, loads


def main(descriptor: int) -> None:
    _end_with_keeper()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    control = socket.socket(fileno=descriptor)
    control.set_inheritable(False)
    os.dup2(2, 1)
    reader = FrameReader()
    while not (bodies := reader.feed(data := control.recv(1 << 16))):
        if not data:
            return
    order = decoded(Load, loads(bodies[0]))

    def report(news: ModuleReport) -> None:
        with suppress(ConnectionError):
            control.sendall(frame(REPORTS.pack(news)), socket.MSG_NOSIGNAL)

    report(Started(os.getpid()))
    os.environ["FLUX_URI"] = order.uri
    sys.argv = [order.path, *order.args]
    handle = None
    try:
        handle = _connect(order.name, descriptor, lambda: report(Running()))
        _import(order.path)(handle, *order.args)
        report(Ended(None))
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and not error.code:
            report(Ended(None))
        else:
            report(Ended(_in_words(error, order.path)))
            if handle and not handle._connection.session.error:
                handle.log(syslog.LOG_DEBUG, traceback.format_exc())
    select.select([control], [], [])  # Otherwise the broker might see us exit before Ended.
    control.detach()


def _end_with_keeper() -> None:
    """Our parent, the keeper, kills a module that will not stop. If it is killed, so are we."""
    os.setpgid(0, 0)
    Tripwire(signal.SIGKILL).aim(os.getpid())
    signal_at_parents_death(signal.SIGKILL)
    if os.getppid() != os.getsid(0):
        os._exit(1)


def _connect(name: str, descriptor: int, on_running: Callable[[], None]) -> Flux:
    handle = Flux()
    handle._module_name, handle._module_started = name, on_running
    handle.service_register(name).get()
    handle._reactor.soon(on_running)
    handle.fd_watcher_create(descriptor, lambda *_: handle.reactor_stop(), FLUX_POLLIN).start()
    rank = handle.get_rank()

    def ping(_: Flux, __: object, request: Message, ___: None) -> None:
        echo = request.payload if isinstance(request.payload, dict) else {}
        who = {"userid": request.userid, "rolemask": request.rolemask}
        handle.respond(request, {**echo, "route": f"{rank}!{name}", "rank": rank, **who})

    def stats(_: Flux, __: object, request: Message, ___: None) -> None:
        pending = len(handle._mailbox.unanswered) - 1
        handle.respond(request, {"pid": os.getpid(), "pending_requests": pending})

    # The module's own handlers of these topics start later, and so take precedence.
    for topic, callback in (("ping", ping), ("stats-get", stats)):
        handle.msg_watcher_create(callback, FLUX_MSGTYPE_REQUEST, f"{name}.{topic}").start()
    return handle


def _import(path: str) -> Callable[..., object]:
    spec = importlib.util.spec_from_file_location("__flux_module__", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # This Python has ignored the variable, so that it could not displace our own imports.
    if wanted := os.environ.get("PYTHONPATH"):
        sys.path[:0] = map(os.path.abspath, wanted.split(os.pathsep))
    sys.path.append(os.path.dirname(path))
    # Not through the loader, whose cache would miss an edit within the second of the last load.
    with open(path, "rb") as source:
        exec(compile(source.read(), path, "exec"), vars(module))
    return resolve_entry_point(module)


def _in_words(error: BaseException, path: str) -> str:
    lines = [
        entry.lineno
        for entry in traceback.extract_tb(error.__traceback__)
        if entry.filename == path
    ]
    what = describe(error) if isinstance(error, OSError) else f"{type(error).__name__}: {error}"
    return " ".join((f"line {lines[-1]}: {what}" if lines else what).split())[:1000]
