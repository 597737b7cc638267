"""Connections between brokers, behaving as ZeroMQ's do over TCP.

A cut holds packets back until it is mended, as TCP's retransmission does. A reset loses what is
in flight, and the child connects again under a new address. A peer that exits is seen to hang up.
"""

from functools import partial

# A packet no longer than this is a bare pulse.
_HEADER_BYTES = 29


class Network:
    def __init__(self, world):
        self.world = world
        self.listening = {}
        self.connections = {}
        self._cuts = []
        self._opened = 0

    def cut(self, one, other=None):
        """Separate two ranks, or one from all. Returns the function that mends it."""
        self._cuts.append((one, other))
        return partial(self._mend, (one, other))

    def _mend(self, cut):
        self._cuts.remove(cut)
        for connection in list(self.connections):
            connection.up.release()
            connection.down.release()

    def separates(self, a, b):
        return any(
            (one == a and other in (b, None)) or (one == b and other in (a, None))
            for one, other in self._cuts
        )

    def new_address(self):
        self._opened += 1
        return self._opened.to_bytes(4, "big")


class Pipe:
    """One direction of a connection."""

    def __init__(self, network, source, target):
        self.broken = False
        self._network = network
        self._source = source
        self._target = target
        self._last_arrival = 0.0
        self._held = []

    def send(self, function, *args):
        world = self._network.world
        self._last_arrival = max(self._last_arrival, world.now + world.lag())
        world.at(self._last_arrival, self._arrive, function, args)

    def release(self):
        held, self._held = self._held, []
        for function, args in held:
            self._arrive(function, args)

    def _arrive(self, function, args):
        if self._held or self._network.separates(self._source.rank, self._target.rank):
            self._held.append((function, args))
        elif not self.broken:
            function(*args)


class Connection:
    def __init__(self, network, child, parent):
        self.child = child
        self.parent = parent
        self.address = network.new_address()
        self.up = Pipe(network, child, parent)
        self.down = Pipe(network, parent, child)
        network.connections[self] = None

    def reset(self):
        self.up.broken = self.down.broken = True
        self.parent.child_closed(self)
        self.child.parent_closed(self)


class Transport:
    """The ``flux_broker.overlay.overlay.Transport`` of one simulated process."""

    def __init__(self, network, loop, rank, endpoint):
        self.rank = rank
        self.endpoint = endpoint
        self.uplink = None
        self._network = network
        self._world = network.world
        self._loop = loop
        self._receiver = None
        self._children = {}
        self._wanted = None
        self._unsent = []

    def start(self, receiver):
        self._receiver = receiver
        self._network.listening[self.endpoint] = self

    def connect(self, parent):
        self._hang_up_on_parent()
        self._wanted, self._unsent = parent, []
        self._dial(parent)

    def send_up(self, packet):
        if connection := self.uplink:
            self._count(packet)
            connection.up.send(connection.parent.from_child, connection, packet)
        else:
            self._unsent.append(packet)

    def send_down(self, address, packet):
        if connection := self._children.get(address):
            self._count(packet)
            connection.down.send(connection.child.from_parent, connection, packet)
        return connection is not None

    def close(self):
        if self._network.listening.get(self.endpoint) is self:
            del self._network.listening[self.endpoint]
        self._wanted = None
        self._hang_up_on_parent()
        for connection in self._children.values():
            connection.down.send(connection.child.parent_closed, connection)
        self._children = {}

    def children(self):
        return [connection.child for connection in self._children.values()]

    def lose_unsent(self):
        """A process that is killed may not have handed all its packets to the kernel yet."""
        if self.uplink and self._world.chance(0.5):
            self.uplink.up.broken = True
            self.uplink.up = Pipe(self._network, self, self.uplink.parent)
        for connection in self._children.values():
            if self._world.chance(0.5):
                connection.down.broken = True
                connection.down = Pipe(self._network, self, connection.child)

    def vanish(self):
        """Its host has died, so its children are not told that their connections have closed."""
        for connection in self._children.values():
            connection.up.broken = connection.down.broken = True
        self._children = {}

    def _count(self, packet):
        if len(packet) > _HEADER_BYTES and b"heartbeat.pulse" not in packet:
            self._world.step(packet)

    def _hang_up_on_parent(self):
        if connection := self.uplink:
            self.uplink = None
            connection.up.send(connection.parent.child_closed, connection)

    def _dial(self, address):
        if self._wanted is not address or self.uplink:
            return
        parent = self._network.listening.get(address.endpoint)
        if not parent or self._network.separates(self.rank, address.rank):
            self._world.after(0.2, self._dial, address)
            return
        self.uplink = Connection(self._network, self, parent)
        parent._children[self.uplink.address] = self.uplink
        unsent, self._unsent = self._unsent, []
        for packet in unsent:
            self.send_up(packet)

    # From the other end of a connection

    def from_child(self, connection, packet):
        self._loop.post(self._receiver.from_child, connection.address, packet)

    def from_parent(self, connection, packet):
        if connection is self.uplink:
            self._loop.post(self._receiver.from_parent, packet)

    def child_closed(self, connection):
        if self._children.pop(connection.address, None):
            self._loop.post(self._receiver.child_hung_up)

    def parent_closed(self, connection):
        if connection is self.uplink:
            self.uplink = None
            self._loop.post(self._receiver.parent_hung_up)
            self._world.after(self._world.span(0.02, 0.2), self._dial, self._wanted)
