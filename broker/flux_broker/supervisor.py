"""``flux start -s N``: forks N brokers on this host, boots them over PMI-1, and sees them out.

Everything is imported once, before the forks, so brokers start at once and share their code.
The instance lasts as long as rank 0 does.
"""

import ctypes
import gc
import importlib
import os
import selectors
import signal
import socket
import sys
import time
import traceback

from flux import _pmi
from flux._errors import describe
from flux_broker import program, signals
from flux_broker.loader import catalogue
from flux_broker.process import Launch, run_broker
from flux_broker.rundir import rundir
from flux_broker.topology import Topology

_PR_SET_PDEATHSIG = 1
_EXIT_SECONDS = 20.0


def run_instance(launch: Launch, size: int) -> int:
    Topology.parse(launch.attrs["tbon.topo"], size)
    program.check(launch.command)
    for listing in catalogue():
        listing.resolve()
    if size > 1:
        importlib.import_module("flux_broker.zmq_transport")
    gc.freeze()
    signals.block()
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD})
    with rundir(launch.attrs.get("rundir")) as launch.attrs["rundir"]:
        ranks: dict[int, int] = {}
        connections: list[socket.socket] = []
        try:
            for rank in range(size):
                ranks[_fork_broker(launch, rank, size, connections)] = rank
            _serve_pmi(connections)
            return _wait_for_leader(ranks)
        finally:
            for connection in connections:
                connection.close()
            _end_the_rest(ranks)


def _fork_broker(launch: Launch, rank: int, size: int, connections: list[socket.socket]) -> int:
    ours, theirs = socket.socketpair()
    connections.append(ours)
    if pid := os.fork():
        theirs.close()
        return pid
    code = 1
    try:
        for connection in connections:
            connection.close()
        if rank:
            # Signals to our process group are for rank 0, which ends the others in order.
            os.setpgid(0, 0)
        else:
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
        os.environ.update(PMI_FD=str(theirs.detach()), PMI_RANK=str(rank), PMI_SIZE=str(size))
        code = run_broker(launch)
    except OSError as error:
        # When one broker fails to boot the others find PMI closed, which is no news.
        if not isinstance(error, ConnectionError):
            print(f"flux-start: {describe(error)}", file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _serve_pmi(connections: list[socket.socket]) -> None:
    """Serve until every broker has hung up, or one has done so before it finalized."""
    finalized = set()

    def send(rank: int, line: bytes) -> None:
        if _pmi.parse_line(line)["cmd"] == "finalize_ack":
            finalized.add(rank)
        connections[rank].sendall(line)

    size = len(connections)
    server = _pmi.Server(
        "flux", size, size, {}, send, lambda _: server.leave_barrier({}), lambda _, __: None
    )
    with selectors.DefaultSelector() as selector:
        for rank, connection in enumerate(connections):
            selector.register(connection, selectors.EVENT_READ, rank)
        while len(finalized) < size:
            for key, _ in selector.select():
                if not (data := connections[key.data].recv(4096)):
                    raise OSError(f"rank {key.data} failed to start")
                server.feed(key.data, data)
                if key.data in finalized:
                    selector.unregister(key.fileobj)
                    connections[key.data].close()


def _reap(ranks: dict[int, int]) -> dict[int, int]:
    """The exit codes, by rank, of the brokers that have exited."""
    codes = {}
    while ranks and (reaped := os.waitpid(-1, os.WNOHANG))[0]:
        if reaped[0] in ranks:
            code = os.waitstatus_to_exitcode(reaped[1])
            codes[ranks.pop(reaped[0])] = code if code >= 0 else 128 - code
    return codes


def _wait_for_leader(ranks: dict[int, int]) -> int:
    leader = next(iter(ranks))
    while 0 not in (codes := _reap(ranks)):
        info = signal.sigwaitinfo(signals.TAKEN | {signal.SIGCHLD})
        if info.si_signo != signal.SIGCHLD and not signals.from_keyboard(info):
            os.kill(leader, info.si_signo)
    return codes[0]


def _end_the_rest(ranks: dict[int, int]) -> None:
    for pid in ranks:
        os.kill(pid, signal.SIGTERM)
        os.kill(pid, signal.SIGCONT)
    deadline = time.monotonic() + _EXIT_SECONDS
    _reap(ranks)
    while ranks and (left := deadline - time.monotonic()) > 0:
        signal.sigtimedwait({signal.SIGCHLD}, left)
        _reap(ranks)
    for pid in ranks:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
