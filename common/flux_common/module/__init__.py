"""The framework for the modules that run inside a broker's loop. Private."""

from flux_common.module.base import Module
from flux_common.module.handlers import LATER, Request, event, request, stream
from flux_common.module.seams import Helper, Host, Machine, Worker
from flux_common.module.subscription import Subscription
from flux_common.module.turn import Stage, Turn

__all__ = [
    "LATER",
    "Helper",
    "Host",
    "Machine",
    "Module",
    "Request",
    "Stage",
    "Subscription",
    "Turn",
    "Worker",
    "event",
    "request",
    "stream",
]
