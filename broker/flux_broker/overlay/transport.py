"""The seam between the overlay and the network.

A transport carries packets in order, may lose some when a connection breaks, and never blocks.
"""

from typing import Protocol

from flux_broker.overlay.topology import BrokerAddress


class Receiver(Protocol):
    def from_parent(self, packet: bytes) -> None: ...

    def from_child(self, address: bytes, packet: bytes) -> None: ...

    def parent_hung_up(self) -> None: ...

    def child_hung_up(self) -> None:
        """Some child's connection has closed. Sending to each tells which."""


class Transport(Protocol):
    def start(self, receiver: Receiver) -> None: ...

    def connect(self, parent: BrokerAddress) -> None:
        """Leave the present parent, if any, and keep trying to reach this one."""

    def send_up(self, packet: bytes) -> None: ...

    def send_down(self, address: bytes, packet: bytes) -> bool:
        """False when that child's connection is gone."""

    def close(self) -> None: ...
