import asyncio
import os
import socket
from collections.abc import Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

from flux.core import _dialing, _ssh
from flux.uri import FluxURIResolver
from flux_broker.system import signals
from flux_broker.system.initial_program import InitialProgram
from flux_broker.system.machine import call_from_thread
from flux_broker.system.rundir import rundir
from flux_cmd.framework.cli import warn
from flux_cmd.instance.tunnel import Tunnel
from flux_common.options import argument, option

# These would tie the command to a job of the instance that flux proxy was started in.
_JOB_VARIABLES = ("FLUX_JOB_ID", "FLUX_KVS_NAMESPACE", "FLUX_PROXY_REMOTE")


def main(
    target: str = argument("TARGET"),
    command: list[str] | None = argument("[COMMAND...]", None),
    nohup: bool = option("-n --nohup", "Let the command go on when the instance is gone."),
    force: bool = option("-f --force", "Connect whatever the version, as is always done."),
) -> int:
    """Run a command or a shell whose flux commands go to another instance.

    TARGET is anything that flux uri takes. All connections to another host share one ssh session.
    With dir:DIR there is no ssh, and the command goes on while one leader follows another.

    Example: flux proxy $(flux job last) flux jobs -a
    """
    uri = str(FluxURIResolver().resolve(target))
    words = command[1:] if command and command[0] == "--" else command or []
    for name in _JOB_VARIABLES:
        os.environ.pop(name, None)
    if _dialing.served_directory(uri):
        _dialing.open_socket(uri).close()
        os.environ["FLUX_URI"] = uri
        return asyncio.run(_supervise(words, nohup, _never_ends()))
    authority, path = _dialing.split(uri)
    if _dialing.is_here(authority):
        os.environ["FLUX_URI"] = f"local://{os.path.abspath(path)}"
        return asyncio.run(_supervise(words, nohup, _watch(_dialing.open_local(path))))
    with (
        _ssh.relay(authority, path, "--many") as relay,
        rundir(None, None) as (directory, _),
        socket.socket(socket.AF_UNIX) as listener,
    ):
        listener.bind(f"{directory}/local")
        listener.listen(socket.SOMAXCONN)
        os.environ.update(FLUX_URI=f"local://{directory}/local", FLUX_PROXY_REMOTE=authority)
        return asyncio.run(_supervise(words, nohup, _forward(listener, relay)))


async def _never_ends() -> None:
    await asyncio.Event().wait()


async def _watch(broker: socket.socket) -> None:
    broker.setblocking(False)
    with broker, suppress(ConnectionError):
        while await asyncio.get_running_loop().sock_recv(broker, 4096):
            pass


async def _forward(listener: socket.socket, relay: socket.socket) -> None:
    tunnel = Tunnel(*await asyncio.open_connection(sock=relay))
    server = await asyncio.start_unix_server(tunnel.accept, sock=listener, backlog=socket.SOMAXCONN)
    await tunnel.serve_clients()
    server.close()


async def _supervise(words: list[str], nohup: bool, connection: Coroutine[Any, Any, None]) -> int:
    """Run the command, and hang it up if ``connection`` ends first."""
    loop = asyncio.get_running_loop()
    child = InitialProgram(loop, words, "flux-proxy")
    signals.block()
    signals.watch(partial(call_from_thread, loop, child.signal))
    running, connected = asyncio.create_task(child.run()), asyncio.create_task(connection)
    await asyncio.wait([running, connected], return_when=asyncio.FIRST_COMPLETED)
    # A command such as flux shutdown ends because the instance did, and should not be blamed.
    if not (await asyncio.wait([running], timeout=1))[0]:
        warn("lost the connection to Flux")
        if not nohup:
            child.hang_up()
    return await running
