"""The ``Machine`` of a simulated broker: its clock, its threads and its launcher."""

import math

from simulator.launcher import LauncherProcess
from simulator.world import EPOCH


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


class Machine:
    def __init__(self, world, loop, cores, scripts):
        self.world = world
        self.loop = loop
        self.scripts = scripts
        self.launchers = []
        self.cores = cores
        #: When the batch system takes it away, by ``now``.
        self.ends_at = math.inf

    def tasks(self):
        return [task for launcher in self.launchers for task in launcher.tasks]

    def now(self):
        return EPOCH + self.world.now

    def token(self):
        return self.world.random.getrandbits(63)

    def describe(self):
        return {"cores": self.cores, "gpus": 0, "memory": 1 << 34}

    def start_worker(self, name):
        return Thread(self.world, self.loop)

    def start_helper(self, module, on_frame, on_exit):
        self.launchers.append(LauncherProcess(self, on_frame, on_exit))
        return self.launchers[-1]
