"""The handle: one connection to a broker, for one thread."""

from collections import deque
from types import TracebackType
from typing import Any

from flux import _wire
from flux.constants import FLUX_NODEID_ANY, FLUX_RPC_NORESPONSE
from flux.core._connection import Connection
from flux.core._reactor import Reactor
from flux.rpc import RPC


class Flux:
    """Connect to the instance at ``url``, or to the one that this program runs in."""

    def __init__(self, url: str | bytes | None = None, flags: int = 0) -> None:
        self._events: deque[_wire.Message] = deque()
        self._connection = Connection(url, self._events.append)
        self._reactor = Reactor(self._connection)

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> "Flux":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.close()

    def rpc(
        self, topic: str, payload: Any = None, nodeid: int = FLUX_NODEID_ANY, flags: int = 0
    ) -> RPC:
        """Send a request now, and return the future of its response."""
        return RPC(self, topic, payload, nodeid, flags)

    def attr_get(self, attr_name: str) -> str:
        return str(self.rpc("attr.get", {"name": attr_name}).get()["value"])

    def attr_set(self, attr: str, value: str) -> None:
        self.rpc("attr.set", {"name": attr, "value": value}).get()

    def get_rank(self) -> int:
        return int(self.attr_get("rank"))

    def event_subscribe(self, topic: str) -> None:
        """Receive the events whose topics start with ``topic``."""
        self.rpc("event.subscribe", {"topic": topic}).get()

    def event_send(self, topic: str, payload: Any = None) -> None:
        self.rpc("event.publish", {"topic": topic, "payload": payload}, 0, FLUX_RPC_NORESPONSE)

    def event_recv(self) -> _wire.Message:
        while not self._events:
            self._connection.read()
        return self._events.popleft()

    def reactor_run(self) -> int:
        """Run callbacks until none is waiting any more, or until ``reactor_stop``."""
        self._reactor.run()
        return 0

    def reactor_stop(self) -> None:
        self._reactor.stop()
