"""The ``Machine`` of a simulated broker: its clock, its threads and its launcher."""

import signal
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from flux_common.formats import eventlog
from flux_common.protocol.launcher import (
    ORDERS,
    REPORTS,
    CutShort,
    EnteredBarrier,
    Exited,
    Finished,
    InputTaken,
    Inspect,
    Inspected,
    KeepEnvironment,
    Launch,
    LeaveBarrier,
    OutputEvents,
    Ping,
    SendInput,
    Signal,
    Signalled,
    Start,
    Started,
    StillRunning,
    Terminate,
)
from flux_common.protocol.wire import dumps, loads
from simulator.world import EPOCH


@dataclass(eq=False)
class Script:
    """What the tasks of a job do, and a record of their starts. Its key is the job's command."""

    seconds: float = 0.001
    lines: int = 0
    #: The first task exits with 1 this many times.
    failures: int = 0
    ignores_sigterm: bool = False
    #: Whether a task takes a second to save its work at SIGTERM, and then exits with 0.
    saves: bool = False
    #: What each node puts for a PMI barrier at its start, if anything.
    puts: int = 0
    #: By node: how many values came out of each barrier.
    barriers: dict = field(default_factory=lambda: defaultdict(list), repr=False)
    starts: Counter = field(default_factory=Counter)
    #: How often the first task has run to its end and succeeded.
    completions: int = 0
    #: When each attempt first started anywhere, and the most that another node was behind.
    first_starts: dict[int, float] = field(default_factory=dict, repr=False)
    latest_start: float = 0.0


class Thread:
    def __init__(self, world, loop):
        self._world = world
        self._loop = loop
        self._busy_until = 0.0

    def submit(self, function, on_result, on_error):
        slow = self._world.span(0.01, 1) if self._world.chance(0.02) else 0
        self._busy_until = max(self._busy_until, self._world.now) + self._world.lag() + slow
        self._world.at(self._busy_until, self._run, function, on_result, on_error)

    def close(self):
        pass

    def _run(self, function, on_result, on_error):
        if self._loop.alive:
            try:
                self._loop.post(on_result, function())
            except Exception as error:
                self._loop.post(on_error, error)
            self._world.step()


class Launcher:
    """Obeys ``flux_common.protocol.launcher``, with tasks that follow their scripts.

    It is a process of its own, so tasks go on while their broker is paused.
    """

    def __init__(self, machine, on_frame, on_exit):
        self.alive = True
        self.running = {}
        self._machine = machine
        self._world = machine.world
        self._on_frame = on_frame
        self._on_exit = on_exit
        self._listening = True
        self._greeted = False
        self._last_order = 0.0
        self._saving = set()

    def send(self, body):
        if self._greeted:
            self._last_order = max(self._last_order, self._world.now + self._world.lag())
            self._world.at(self._last_order, self._obey, loads(body))
        self._greeted = True

    def close(self):
        self._listening = False
        self.die()

    def die(self):
        if self.alive:
            self.alive = False
            self.running.clear()
            self._world.after(self._world.lag(), self._machine.loop.post, self._on_exit)

    def get_sigterm(self):
        for serial in self.running:
            self._report(Signalled(serial))

    def signal_task(self, serial, number):
        if serial not in self.running:
            return
        script = self._script(serial)
        if number == signal.SIGTERM and script.saves:
            self._saving.add(serial)
            self._world.after(1, self._end, serial, 0)
        elif number != signal.SIGTERM or not script.ignores_sigterm:
            self._end(serial, number)

    def _report(self, *reports):
        self._world.step()
        self._machine.loop.post(self._deliver, dumps(list(map(REPORTS.pack, reports))))

    def _deliver(self, frame):
        if self._listening:
            self._on_frame(frame)

    def _obey(self, orders):
        for order in map(ORDERS.unpack, orders if self.alive else ()):
            match order:
                case Start(serial):
                    self._start(serial, Launch.of(order))
                case KeepEnvironment():
                    pass
                case _ if order.serial not in self.running:
                    pass
                case Terminate(serial, number):
                    self._report(CutShort(serial))
                    self.signal_task(serial, number)
                case Signal(serial, number):
                    self.signal_task(serial, number)
                case SendInput(serial):
                    self._report(InputTaken(serial))
                case LeaveBarrier(serial, values):
                    self._script(serial).barriers[self.running[serial].node].append(len(values))
                case Inspect(serial):
                    self._report(Inspected(serial, {"tasks": [], "step": None}))
                case Ping(serial):
                    self._report(StillRunning(serial))

    def _script(self, serial):
        return self._machine.scripts[self.running[serial].program.command[0]]

    def _start(self, serial, launch):
        world, name = self._world, launch.program.command[0]
        world.note(f"{self._machine.loop.name} starts tasks {launch.task_ranks} of {name}")
        for other in self._machine.launches():
            if other.cores & launch.cores:
                world.fail("a core runs one job at a time", f"{name}, {other.program.command[0]}")
        self.running[serial] = launch
        script = self._script(serial)
        script.starts.update(launch.task_ranks)
        behind = world.now - script.first_starts.setdefault(launch.attempt, world.now)
        script.latest_start = max(script.latest_start, behind)
        self._report(Started(serial, [100 + rank for rank in launch.task_ranks]))
        if script.puts:
            self._report(EnteredBarrier(serial, {str(launch.node): "x" * script.puts}))
        seconds = script.seconds + min(script.seconds, 5) * world.random.random()
        for line in range(script.lines):
            world.after(seconds * line / script.lines, self._print, serial, line)
        fails = launch.node == 0 and script.starts[0] <= script.failures
        world.after(seconds, self._run_out, serial, fails)

    def _run_out(self, serial, fails):
        if serial in self.running and serial not in self._saving:
            self._script(serial).completions += not fails and self.running[serial].node == 0
            self._end(serial, fails << 8)

    def _print(self, serial, line):
        if launch := self.running.get(serial):
            text = "".join(
                eventlog.line(
                    self._machine.now(),
                    "data",
                    {"stream": "stdout", "rank": str(rank), "data": f"{line}\n"},
                )
                for rank in launch.task_ranks
            )
            self._report(OutputEvents(serial, text.encode()))

    def _end(self, serial, status):
        if launch := self.running.pop(serial, None):
            rank, code = launch.task_ranks[0], status >> 8 or (status and 128 + status)
            self._report(Exited(serial, rank, 0, 100 + rank, status), Finished(serial, code))


class Machine:
    def __init__(self, world, loop, cores, scripts):
        self.world = world
        self.loop = loop
        self.scripts = scripts
        self.launchers = []
        self._cores = cores

    def launches(self):
        return [launch for launcher in self.launchers for launch in launcher.running.values()]

    def now(self):
        return EPOCH + self.world.now

    def token(self):
        return self.world.random.getrandbits(63)

    def describe(self):
        return {"cores": self._cores, "gpus": 0, "memory": 1 << 34}

    def start_worker(self, name):
        return Thread(self.world, self.loop)

    def start_helper(self, module, on_frame, on_exit):
        self.launchers.append(Launcher(self, on_frame, on_exit))
        return self.launchers[-1]
