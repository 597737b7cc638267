"""The brokers of one instance, each a simulated process."""

import asyncio
import signal
import syslog
from dataclasses import dataclass
from functools import cache

from flux_broker.broker import Broker
from flux_broker.overlay.topology import BrokerAddress, Topology, TreePosition
from flux_broker.services import attributes
from flux_common.module import Turn
from simulator.machine import Machine
from simulator.network import Network, Transport
from simulator.world import PlantedFault


@dataclass(frozen=True)
class Shape:
    size: int
    fanout: int
    cores: int
    #: ``tbon.peer-timeout``.
    timeout: float = 60
    #: Whether a launcher has started the brokers, so that a lost one cannot return.
    launched: bool = False


class Talking:
    """Makes a broker tell its log to the world."""

    def log(self, source, level, text):
        world = self.machine.world
        if text.startswith("Traceback") and PlantedFault.__name__ in text.splitlines()[-1]:
            pass
        elif text.startswith("Traceback") or "did not stop cleanly" in text:
            world.fail("no internal errors", f"in {self.loop.name}\n{text}")
        elif level < syslog.LOG_DEBUG or source == "overlay":
            world.note(f"{self.loop.name} logs {source}: {text}")
        super().log(source, level, text)


class _Broker(Talking, Broker):
    pass


class Process:
    """``make_broker`` takes what every kind of broker needs first, and then its attributes."""

    def __init__(self, allocation, rank, make_broker, name=None):
        world, name = allocation.world, name or f"{allocation.name}{rank}"
        self.rank = rank
        self.clients = {}
        self.exit_code = None
        self.loop = loop = world.new_loop(name)
        self.machine = Machine(world, loop, allocation.shape.cores, allocation.scripts)
        endpoint = allocation.endpoint(rank)
        self.transport = Transport(allocation.network, loop, rank, endpoint)
        self._allocation = allocation
        self._program_ended = asyncio.Event()
        attrs = allocation.attrs | {"hostname": f"node{rank}", "tbon.endpoint": endpoint}
        self.broker = make_broker((loop, Turn(loop), self.machine, self.transport), attrs)
        loop.create_task(self.broker.run(self._program)).add_done_callback(self._returned)

    @property
    def alive(self):
        return self.loop.alive

    def kill(self):
        if self.alive:
            self.transport.lose_unsent()
            self._end()

    def get_sigterm(self):
        if self.rank:
            self.broker.leave(128 + signal.SIGTERM)
        else:
            self.broker.begin_ending(signal.SIGTERM)
            self._program_ended.set()

    def end_program(self):
        self.loop.post(self._program_ended.set)

    async def _program(self):
        self._allocation.started = True
        await self._program_ended.wait()
        return 0

    def _returned(self, task):
        error = None if task.cancelled() else task.exception()
        if self.alive:
            if error and not (self.rank and isinstance(error, TimeoutError)):
                self.loop.call_exception_handler({"exception": error})
            self.exit_code = 1 if error else task.result()
            self._allocation.world.note(f"{self.loop.name} exits: {error or self.exit_code}")
            self._end()

    def _end(self):
        self.loop.alive = False
        self.transport.close()
        for launcher in self.machine.launchers:
            launcher.die()
        for client in list(self.clients):
            client.hung_up()


class Allocation:
    def __init__(self, world, name, shape, statedir, scripts):
        world.note(f"allocation {name} has {shape}")
        self.world = world
        self.name = name
        self.shape = shape
        self.statedir = statedir
        self.scripts = scripts
        self.network = Network(world)
        self.topology = Topology.parse(f"kary:{shape.fanout}", shape.size)
        # Each broker walks the whole tree once, which adds up when one process holds thousands.
        self.topology.levels_below = cache(self.topology.levels_below)
        settings = {
            "tbon.peer-timeout": f"{shape.timeout}s",
            "tbon.topo": f"kary:{shape.fanout}",
            "broker.quorum-timeout": f"{shape.timeout}s",
            "statedir": str(statedir),
            "rundir": str(statedir),
        }
        if shape.launched:
            settings["broker.boot-method"] = "simple"
        self.attrs = attributes.initial(settings)
        #: Set once all ranks have joined.
        self.started = False
        #: The latest process of each rank.
        self.processes = {}
        for rank in range(shape.size):
            world.after(world.span(1e-4, 0.5), self.start, rank)

    def endpoint(self, rank):
        return f"sim://{rank}"

    def start(self, rank):
        ancestors = [BrokerAddress(r, self.endpoint(r)) for r in self.topology.ancestors(rank)]
        hosts = [] if rank else [f"node{r}" for r in range(self.shape.size)]
        position = TreePosition(rank, self.topology, ancestors, hosts)
        self.processes[rank] = Process(
            self, rank, lambda first, attrs: _Broker(*first, position, attrs, {}, lambda line: None)
        )

    def alive(self):
        return sorted(rank for rank, process in self.processes.items() if process.alive)

    def members(self):
        return self.processes[0].broker.overlay.membership.snapshot()
