"""The brokers of a served instance: one leader after another, and the groups that join them."""

import errno
import math
from dataclasses import dataclass, field
from functools import partial

from flux_broker.overlay.topology import BrokerAddress, Topology, TreePosition
from flux_broker.served.admission import Applicant
from flux_broker.served.leader import Leader
from flux_broker.served.node import Node, Terms, grafted
from flux_broker.services import attributes
from flux_common.host.contact import Contact
from simulator.allocation import Process, Talking
from simulator.machine import Machine
from simulator.network import Network, Transport

#: How long nodes keep their tasks without a leader, and how long they try to join.
GRACE_SECONDS = 150


class _Leader(Talking, Leader):
    pass


class _Node(Talking, Node):
    pass


class LeaderProcess(Process):
    def get_sigterm(self):
        self.broker.stop(0)
        self._program_ended.set()

    def end_program(self):
        """This is what ``flux shutdown`` does."""
        self.loop.post(self.broker.begin_ending)
        super().end_program()


class NodeProcess(Process):
    told_to_end = False

    def get_sigterm(self):
        self.told_to_end = True
        self.broker.leave(0)


@dataclass(eq=False)
class Group:
    """One ``flux join``."""

    size: int
    time_limit: float = math.inf
    idle_timeout: float = 0.0
    #: Its brokers, once it has been admitted.
    processes: list = field(default_factory=list)
    #: Whether it has neither been refused, nor started all its brokers.
    arriving: bool = True

    @property
    def stays(self):
        return self.time_limit == math.inf and not self.idle_timeout


class Campaign:
    """To the rest of the simulator it is an ``Allocation``. ``shape`` is that of a large group."""

    name = "n"

    def __init__(self, world, shape, scripts, leader_runs_jobs):
        world.note(f"a campaign has {shape}; its leader runs jobs: {leader_runs_jobs}")
        self.world = world
        self.shape = shape
        self.scripts = scripts
        self.leader_runs_jobs = leader_runs_jobs
        self.network = Network(world)
        self.statedir = None
        #: Whether the latest leader has got ready.
        self.started = False
        self.leaders = 0
        self.groups = []
        #: Every node that there has been, and the latest leader, by rank.
        self.processes = {}
        self._contact = None
        self._settings = {
            "tbon.peer-timeout": f"{shape.timeout}s",
            "broker.quorum-timeout": f"{GRACE_SECONDS}s",
            "rundir": "/nowhere",
        }
        self.attrs = attributes.initial(self._settings)

    def endpoint(self, rank):
        return f"sim://{rank}" if rank else f"sim://leader{self.leaders}"

    def alive(self):
        return sorted(rank for rank, process in self.processes.items() if process.alive)

    def members(self):
        return self.processes[0].broker.overlay.membership.snapshot()

    def serve(self, statedir):
        self.statedir, self.started, self.leaders = statedir, False, self.leaders + 1
        settings = {"statedir": str(statedir), "broker.grace": f"{GRACE_SECONDS}s"}
        if self.leader_runs_jobs:
            settings["resource.leader-runs-jobs"] = "1"

        def make_leader(first, attrs):
            leader = _Leader(*first, attrs | settings, {}, lambda line: None)
            leader.on_ready = partial(self._publish, leader)
            return leader

        self.processes[0] = LeaderProcess(self, 0, make_leader, f"leader{self.leaders}")

    def _publish(self, leader):
        self.world.note(f"{leader.loop.name} is ready")
        self._contact = Contact("node0", 1, leader.epoch, "", leader.attrs["tbon.endpoint"], "", "")

    def _read_contact(self):
        if not self._contact:
            raise OSError(errno.ENOENT, "there is no contact file")
        return self._contact

    def join(self, size, time_limit=math.inf, idle_timeout=0.0):
        self.groups.append(group := Group(size, time_limit, idle_timeout))
        loop = self.world.new_loop(f"group{len(self.groups)}")
        self.world.note(f"{loop.name} applies: {group}")
        applying = loop.create_task(self._apply(group, loop))
        applying.add_done_callback(lambda task: task.cancelled() or task.result())
        return group

    async def _apply(self, group, loop):
        world, deadline = self.world, self.world.now + group.time_limit
        machine = Machine(world, loop, self.shape.cores, self.scripts)
        transport = Transport(self.network, loop, -1, f"sim://{loop.name}")
        applicant = Applicant(loop, machine, transport, self._read_contact, group.size)
        try:
            admission = await applicant.apply(min(GRACE_SECONDS, group.time_limit))
        except OSError as error:
            world.note(f"{loop.name} does not get in: {error}")
            group.arriving = False
            return
        finally:
            transport.close()
        for place in range(group.size):
            world.after(world.span(1e-4, 0.5), self._start_node, group, admission, place, deadline)

    def _start_node(self, group, admission, place, deadline):
        first = admission.first_rank
        topology = Topology.parse(f"kary:{self.shape.fanout}", group.size)
        above = [BrokerAddress(p, self.endpoint(first + p)) for p in topology.ancestors(place)]
        position = grafted(TreePosition(place, topology, above, []), admission)
        left = max(deadline - self.world.now, 0.0)
        terms = Terms(admission, "", group.idle_timeout, left)

        def make_node(first, attrs):
            return _Node(*first, position, attrs, lambda line: None, terms, self._read_contact)

        if position.rank in self.processes:
            self.world.fail("a rank is given once", position.rank)
        process = self.processes[position.rank] = NodeProcess(self, position.rank, make_node)
        process.machine.ends_at = process.machine.now() + left
        group.processes.append(process)
        group.arriving = len(group.processes) < group.size
