"""Runs one broker as this process, on real sockets and signals."""

import asyncio
import gc
import os
import sys
import syslog
import traceback
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, TextIO

from flux._module import Turn
from flux_broker import bootstrap, nesting, program, signals
from flux_broker.broker import Broker
from flux_broker.local import Listener
from flux_broker.machine import RealMachine, call_from_thread
from flux_broker.rundir import rundir
from flux_broker.topology import Place
from flux_broker.transport import Transport


@dataclass(frozen=True)
class Launch:
    """What ``flux start`` was asked for."""

    attrs: dict[str, str]
    config: dict[str, Any]
    command: list[str]


def run_broker(launch: Launch) -> int:
    signals.block()
    attrs = launch.attrs
    attrs["broker.pid"] = str(os.getpid())
    with ExitStack() as cleanup:
        loop = asyncio.new_event_loop()
        cleanup.callback(loop.close)
        attrs["rundir"] = cleanup.enter_context(rundir(attrs.get("rundir")))
        place, transport = _bootstrap(loop, attrs, cleanup)
        nesting.enter(attrs, place.rank)
        if place.rank == 0:
            program.check(launch.command)
        socket_path = f"{attrs['rundir']}/local-{place.rank}"
        os.environ["FLUX_URI"] = attrs["local-uri"] = f"local://{socket_path}"

        turn = Turn(loop)
        machine = RealMachine(loop, turn, attrs)
        show_log = partial(_show, [sys.stderr, *_log_file(place, attrs, cleanup)])
        broker = Broker(loop, turn, machine, transport, place, attrs, launch.config, show_log)
        machine.log = broker.log
        loop.set_exception_handler(partial(_log_fault, broker))
        cleanup.callback(Listener(broker, broker.router, socket_path).close)
        initial = program.InitialProgram(loop, launch.command)

        def on_signal(number: int, from_keyboard: bool) -> None:
            if initial.started:
                initial.signal(number, from_keyboard)
            elif number in signals.ENDING:
                broker.stop(128 + number)

        signals.watch(partial(call_from_thread, loop, on_signal))
        # Jobs make many small objects and almost no cycles.
        gc.freeze()
        gc.set_threshold(20_000, 20, 100)
        return loop.run_until_complete(broker.run(initial.run))


def _bootstrap(
    loop: asyncio.AbstractEventLoop, attrs: dict[str, str], cleanup: ExitStack
) -> tuple[Place, Transport | None]:
    pmi = bootstrap.connect_to_launcher(attrs)
    if pmi is None or pmi.size == 1:
        if pmi:
            pmi.finalize()
        return bootstrap.alone(attrs), None
    from flux_broker.zmq_transport import ZmqTransport  # A lone broker is spared the import.

    transport = ZmqTransport(loop)
    cleanup.callback(transport.close)
    return bootstrap.over_pmi(pmi, attrs, transport.bind), transport


def _log_file(place: Place, attrs: dict[str, str], cleanup: ExitStack) -> list[TextIO]:
    if place.rank or "log-filename" not in attrs:
        return []
    return [cleanup.enter_context(open(attrs["log-filename"], "a", errors="backslashreplace"))]


def _show(files: list[TextIO], line: str) -> None:
    for file in files:
        try:
            print(line, file=file, flush=True)
        except OSError:
            pass  # Nobody is listening, and the ring still has the line.


def _log_fault(broker: Broker, _: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    error = context.get("exception")
    broker.log("broker", syslog.LOG_ERR, f"internal error: {error!r} in {context['message']}")
    if error:
        broker.log("broker", syslog.LOG_DEBUG, "".join(traceback.format_exception(error)))
