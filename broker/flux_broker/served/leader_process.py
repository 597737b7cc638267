"""``flux serve``: runs a leader as a process, in the background unless asked otherwise.

The KVS keeps a directory to one instance, so a second leader simply fails to open it. Only then is
the contact file consulted, to tell a leader that serves from one that is just exiting.
"""

import errno
import json
import os
import random
import socket
import sys
import syslog
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import NoReturn

import flux
from flux_broker.boot import bootstrap, certificate
from flux_broker.boot.parallel_launchers import Exchange
from flux_broker.broker import Broker
from flux_broker.overlay.topology import Topology, TreePosition
from flux_broker.overlay.zmq_transport import ZmqTransport
from flux_broker.served.leader import Leader
from flux_broker.services.config_check import config_warnings
from flux_broker.services.door import Door
from flux_broker.services.local_socket import Listener
from flux_broker.start import BrokerArguments, set_up
from flux_broker.system import signals
from flux_broker.system.process import BrokerProcess, BrokerSetup, run_broker
from flux_broker.system.rundir import make_room_for_socket
from flux_common.errors import describe, invalid
from flux_common.formats.exit_status import SIGNAL_BASE
from flux_common.host import contact
from flux_common.module import Machine, Turn

LOG_FILE = "log"
_KEY_FILE = "leader.key"
_MOST_CHILDREN = 8192
# How long a directory may stay locked by a leader that was killed, and by one that is exiting.
_DYING_SECONDS = 3.0
_EXITING_SECONDS = 120.0
_ANSWER_SECONDS = 5.0


class AlreadyServed(Exception):
    """Its argument is the contact of the leader that serves the directory."""


def serve(directory: str, arguments: BrokerArguments, foreground: bool) -> int:
    """Returns once the leader is ready, or in the ``foreground`` when it has exited.

    ``directory`` is absolute. The attribute ``broker.grace`` must be among the settings.
    """
    if any(setting.startswith("statedir=") for setting in arguments.settings):
        raise invalid(f"-Sstatedir has no use here, since the state is kept in {directory}")
    defaults = [f"log-stderr-level={syslog.LOG_INFO}"]
    defaults += [f"log-filename={directory}/{LOG_FILE}"] if foreground else []
    settings = [*defaults, *arguments.settings, f"statedir={directory}", "broker.rc2_none"]
    setup = set_up(replace(arguments, settings=settings))
    if setup.table or "broker.boot-method" in setup.attrs:
        raise invalid("nodes come with 'flux join', so a [bootstrap] table or method has no use")
    for warning in config_warnings(setup.config):
        print(f"flux-serve: WARNING: {warning}", file=sys.stderr)
    try:
        os.makedirs(directory, 0o700, exist_ok=True)
        log = os.open(f"{directory}/{LOG_FILE}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    except OSError as error:
        problem = "it is not a directory" if error.errno == errno.EEXIST else error.strerror
        raise OSError(error.errno, f"cannot keep state in {directory}: {problem}") from None
    if foreground:
        os.close(log)
        return _when_free(directory, partial(_run_here, setup))
    return _when_free(directory, partial(_run_in_background, setup, log))


def _when_free(directory: str, attempt: Callable[[], int]) -> int:
    began = time.monotonic()
    patience = _DYING_SECONDS
    while True:
        try:
            return attempt()
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            if _holder_is_exiting(directory, describe(error)):
                patience = _EXITING_SECONDS
            if time.monotonic() - began > patience:
                raise
        time.sleep(random.uniform(0.05, 0.3))  # Two that start together keep each other out.


def _holder_is_exiting(directory: str, complaint: str) -> bool:
    """Raises ``AlreadyServed`` if it is a leader that means to stay."""
    with suppress(OSError):
        holder = contact.read_contact(directory)
        if holder.host != socket.gethostname():
            if complaint.endswith(f"process {holder.pid} on {holder.host}"):
                raise AlreadyServed(holder)
            return False
        with flux.Flux(holder.local_uri) as handle:
            answer = handle.rpc("broker.state").wait_for(_ANSWER_SECONDS).get()
        if answer["state"] == "run" and not answer["ending"]:
            raise AlreadyServed(holder)
        return True
    return False


def _run_here(setup: BrokerSetup, on_ready: Callable[[], None] = lambda: None) -> int:
    fresh = replace(setup, attrs=dict(setup.attrs))
    try:
        return run_broker(fresh, None, partial(_LeaderProcess, on_ready=on_ready))
    except OSError:
        # Signals stay blocked, and the user may not want to wait for the next attempt.
        signals.watch(lambda number, _: os._exit(SIGNAL_BASE + number))
        raise


def _run_in_background(setup: BrokerSetup, log: int) -> int:
    """The leader writes its error to a pipe, or null when it is ready."""
    reading, writing = os.pipe()
    sys.stdout.flush()
    if not (child := os.fork()):
        _become_daemon(setup, log, writing)
    os.close(writing)
    os.waitpid(child, 0)
    with open(reading, "rb") as pipe:
        report = pipe.readline()
    if not report:
        where = os.path.join(setup.attrs["statedir"], LOG_FILE)
        raise OSError(errno.ECHILD, f"the leader ended before it was ready: see {where}")
    if error := json.loads(report):
        raise OSError(*error)
    return 0


def _become_daemon(setup: BrokerSetup, log: int, pipe: int) -> NoReturn:
    def report(outcome: tuple[int, str] | None) -> None:
        while unreported:
            with suppress(OSError), open(unreported.pop(), "w") as file:
                print(json.dumps(outcome), file=file)

    code, unreported = 1, []
    try:
        os.setsid()
        # The leader does not lead its session, so it can never acquire a terminal.
        if os.fork():
            os._exit(0)
        unreported.append(_keep_only(log, pipe))
        code = _run_here(setup, partial(report, None))
    except (OSError, ValueError) as error:
        if not unreported:
            print(f"flux-serve: {describe(error)}", file=sys.stderr)
        report((getattr(error, "errno", None) or errno.EINVAL, describe(error)))
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(OSError):
            sys.stderr.flush()
        os._exit(code)


def _keep_only(log: int, pipe: int) -> int:
    """Whoever waits for our caller's descriptors to close must not wait for the leader."""
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2 and descriptor != pipe:
            with suppress(OSError):
                os.close(descriptor)
    return pipe


class _LeaderProcess(BrokerProcess):
    _leader: Leader

    def __init__(
        self, setup: BrokerSetup, cleanup: ExitStack, on_ready: Callable[[], None]
    ) -> None:
        super().__init__(setup, cleanup)
        self._directory = self._attrs["statedir"]
        self._report_ready = on_ready
        # The door closes after all else, since its clients take that for the leader's exit.
        self._last_cleanup = cleanup.enter_context(ExitStack())
        self._network = ZmqTransport(self._loop, self._attrs, self._log)
        cleanup.callback(self._network.close)

    def _bootstrap(self, exchange: Exchange | None) -> TreePosition:
        self._attrs["broker.boot-method"] = "serve"
        make_room_for_socket(self._socket_path(0))
        self._open_log_file()
        return TreePosition(0, Topology([0]), [], [self._attrs["hostname"]])

    def _make_broker(
        self, turn: Turn, machine: Machine, position: TreePosition, show_log: Callable[[str], None]
    ) -> Broker:
        attrs, config = self._attrs, self._setup.config
        self._leader = Leader(self._loop, turn, machine, self._network, attrs, config, show_log)
        self._leader.on_claimed = self._listen
        return self._leader

    def _listen(self) -> None:
        self._network.keys = _own_keys(os.path.join(self._directory, _KEY_FILE))
        admitted, _ = contact.join_secret(self._directory, create=True)
        bootstrap.allow_descriptors(_MOST_CHILDREN)
        # On a laptop there may be only loopback. A node on another host then refuses to dial it.
        wildcard = bootstrap.any_tcp_port(self._attrs, for_other_hosts=False)
        self._attrs["tbon.endpoint"] = self._network.bind(wildcard, [admitted.decode()])

    def _on_ready(self, listener: Listener) -> None:
        super()._on_ready(listener)
        attrs = self._attrs
        ours = contact.Contact(
            host=socket.gethostname(),
            pid=os.getpid(),
            epoch=self._leader.epoch,
            local_uri=attrs["local-uri"],
            overlay_address=attrs["tbon.endpoint"],
            door_address=self._open_door(listener),
            public_key=self._network.keys.public,
        )
        contact.write_contact(self._directory, ours)
        self._cleanup.callback(self._withdraw, ours)
        os.chdir(self._directory)  # The user may remove the directory that this was started in.
        text = f"serving {self._directory} as process {ours.pid} at {ours.overlay_address}"
        self._log("broker", syslog.LOG_INFO, text)
        self._report_ready()

    def _open_door(self, listener: Listener) -> str:
        admitted, _ = contact.join_secret(self._directory)
        wildcard = bootstrap.any_tcp_port(self._attrs, for_other_hosts=False)
        door = Door(listener, self._network.keys, admitted.decode(), wildcard)
        self._last_cleanup.callback(door.close)
        return door.address

    def _withdraw(self, ours: contact.Contact) -> None:
        """The KVS is closed by now, so the next leader may have written its own already."""
        with suppress(OSError):
            if contact.read_contact(self._directory) == ours:
                contact.remove_contact(self._directory)

    def _on_signal(self, number: int, from_keyboard: bool) -> None:
        if number not in signals.ENDING:
            pass
        elif self._broker:
            self._end(0)
        else:
            self._loop.call_soon(self._on_signal, number, from_keyboard)


def _own_keys(path: str) -> certificate.Keys:
    if not os.path.exists(path):
        certificate.save(f"{path}.new", certificate.Keys.generate(), {})
        os.replace(f"{path}.new", path)
    return certificate.load(path)
