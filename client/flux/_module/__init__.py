"""The framework for the modules that run inside a broker's loop. Private."""

from flux._module.base import Module
from flux._module.handlers import LATER, Request, event, request, stream
from flux._module.peer import Peer
from flux._module.seams import Helper, Host, Machine, Worker
from flux._module.turn import Stage, Turn

__all__ = [
    "LATER",
    "Helper",
    "Host",
    "Machine",
    "Module",
    "Peer",
    "Request",
    "Stage",
    "Turn",
    "Worker",
    "event",
    "request",
    "stream",
]
