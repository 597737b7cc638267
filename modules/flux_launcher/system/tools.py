"""Runs a program for the launcher's own ends. This is blocking work for the loop."""

import errno
import os
import queue
from collections.abc import Mapping

from flux_launcher.environment import BaseEnvironment
from flux_launcher.system import spawn
from flux_launcher.system.loop import Loop
from flux_launcher.system.processes import Children


def run_tool(
    loop: Loop, children: Children, command: list[str], variables: Mapping[str, str | None]
) -> None:
    """Raises ``OSError`` when it fails, with the last of what it printed."""
    environment = BaseEnvironment(os.environ).updated(variables)
    path = spawn.find_program(command[0], environment.search_path, "/", lambda _: None)
    statuses: queue.SimpleQueue[int] = queue.SimpleQueue()
    reader, writer = os.pipe()
    with open(reader, errors="replace") as output:
        with open(writer, "wb"), open(os.devnull, "rb") as nothing:
            exits_before = children.exits
            pid = spawn.spawn(path, command, environment, "/", [nothing.fileno(), writer, writer])
        loop.post(
            lambda: children.claim(pid, exits_before, lambda status, *_: statuses.put(status))
        )
        printed = output.read()
    if statuses.get():
        raise OSError(errno.EIO, " ".join(printed[-500:].split()) or f"{command[0]} failed")
