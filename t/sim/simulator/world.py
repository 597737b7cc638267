"""The virtual clock, and an event loop for each simulated process."""

import asyncio
import gc
import heapq
import random
import traceback
import zlib
from collections import deque

EPOCH = 1_700_000_000.0


class Violation(Exception):
    """The system has broken a promise."""


class PlantedFault(Exception):
    """What the simulator throws inside a module."""


def require(condition, promise, details=""):
    if not condition:
        raise Violation(f"{promise}: {details}")


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now = 0.0
        #: A checksum of everything that was sent or noted, and when.
        self.digest = 0
        #: The name of the run's temporary directory, which error messages may quote.
        self.scratch = ""
        self.story = []
        self.failure = None
        self._agenda = []
        self._count = 0
        self._loops = []
        self.steps = 0
        self._alarms = {}

    def at(self, when, function, *args):
        self._count += 1
        heapq.heappush(self._agenda, (when, self._count, function, args))

    def after(self, seconds, function, *args):
        self.at(self.now + seconds, function, *args)

    def lag(self):
        """How long something quick takes: mostly microseconds, now and then milliseconds."""
        return 2e-5 + 5e-3 * self.random.random() ** 8

    def span(self, shortest, longest):
        """A duration in which each order of magnitude is as likely as any other."""
        return shortest * (longest / shortest) ** self.random.random()

    def chance(self, probability):
        return self.random.random() < probability

    def note(self, text):
        line = f"{self.now:11.6f} {text.replace(self.scratch, '')}"
        self.story.append(line)
        self.digest = zlib.crc32(line.encode(), self.digest)

    def fail(self, promise, details):
        """For a violation that is seen from inside a broker, which would catch an exception."""
        self.failure = self.failure or Violation(f"{promise}: {details}")

    def step(self, data=b""):
        """Count one step of real work. Faults are timed by these, to land in the thick of it."""
        self.digest = zlib.crc32(data.replace(self.scratch.encode(), b""), self.digest)
        self.steps += 1
        if alarm := self._alarms.pop(self.steps, None):
            alarm()

    def after_steps(self, steps, alarm):
        self._alarms[self.steps + steps] = alarm

    def new_loop(self, name):
        self._loops.append(Loop(self, name))
        return self._loops[-1]

    def run(self, task):
        """Until the task has ended, or a promise is broken."""
        agenda = self._agenda
        gc.disable()  # It would take a tenth of the time, and strike at no fixed point.
        try:
            while not task.done() and not self.failure:
                self.now, _, function, args = heapq.heappop(agenda)
                function(*args)
            if self.failure:
                raise self.failure
            return task.result()
        finally:
            self._unwind()
            gc.enable()

    def _unwind(self):
        digest, story, self.story = self.digest, self.story, []
        for loop in self._loops:
            loop.unwind()
        asyncio._set_running_loop(None)
        self.digest, self.story = digest, story


class Loop(asyncio.AbstractEventLoop):
    """One process. As in asyncio's own loop, input is seen before the timers that are due."""

    def __init__(self, world, name):
        self.name = name
        self.alive = True
        self._world = world
        self._pauses = 0
        self._awake = False
        self._ready = deque()
        self._input = []
        self._due = []
        self._tasks = {}

    # What the simulator uses

    def post(self, function, *args):
        """Input from outside the process."""
        self._input.append((function, args))
        self._wake()

    def pause(self):
        self._pauses += 1

    def resume(self):
        self._pauses -= 1
        self._wake()

    def unwind(self):
        """End the tasks now, or the garbage collector would run their cleanup in a later seed."""
        self.alive = False
        asyncio._set_running_loop(self)
        while self._tasks:
            for task in list(self._tasks):
                task.cancel()
            for _ in range(len(self._ready)):
                self._run(self._ready.popleft())

    def _wake(self):
        if not self._awake and self.alive:
            self._awake = True
            self._world.after(self._world.lag(), self._iterate)

    def _iterate(self):
        if self._pauses or not self.alive:
            self._awake = False
            return
        asyncio._set_running_loop(self)
        ready = self._ready
        arrived, due, self._input, self._due = self._input, self._due, [], []
        waiting = len(ready)
        for _ in range(waiting):
            self._run(ready.popleft())
        for function, args in arrived:
            try:
                function(*args)
            except Exception as error:
                self.call_exception_handler({"exception": error})
        for timer in due:
            self._run(timer)
        # Mostly a process gets through what it has before any more input comes.
        while ready and self.alive and self._world.chance(0.9):
            for _ in range(len(ready)):
                self._run(ready.popleft())
        self._awake = False
        if ready or self._input or self._due:
            self._wake()

    def _run(self, handle):
        if not handle.cancelled():
            handle._run()

    def _expire(self, timer):
        if not timer.cancelled():
            self._due.append(timer)
            self._wake()

    def _forget(self, task):
        del self._tasks[task]

    # What asyncio uses

    def time(self):
        return self._world.now

    def call_soon(self, callback, *args, context=None):
        handle = asyncio.Handle(callback, args, self, context)
        self._ready.append(handle)
        self._wake()
        return handle

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self._world.now + delay, callback, *args, context=context)

    def call_at(self, when, callback, *args, context=None):
        timer = asyncio.TimerHandle(when, callback, args, self, context)
        self._world.at(max(when, self._world.now), self._expire, timer)
        return timer

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, **options):
        task = asyncio.Task(coro, loop=self, **options)
        self._tasks[task] = None
        task.add_done_callback(self._forget)
        return task

    def call_exception_handler(self, context):
        # What the garbage collector reports comes at no fixed time, and would spoil the replay.
        if self.alive and "future" not in context and "task" not in context:
            text = "".join(traceback.format_exception(context["exception"]))
            self._world.fail("no internal errors", f"in {self.name}\n{text}")

    def get_debug(self):
        return False

    def is_closed(self):
        return False

    def _timer_handle_cancelled(self, handle):
        pass
