"""A job's tasks: processes that follow a script, and speak through pipes and sockets."""

import signal
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from flux_common.host.pmi_wire import MAX_PMI_VALUE, format_line, parse_line


@dataclass(eq=False)
class Script:
    """What the tasks of a job do, and a record of their starts. Its key is the job's command."""

    seconds: float = 0.001
    lines: int = 0
    #: Each line is padded to this length.
    width: int = 0
    #: The first task exits with 1 this many times.
    failures: int = 0
    ignores_sigterm: bool = False
    #: Whether a task takes a second to save its work at SIGTERM, and then exits with 0.
    saves: bool = False
    #: How many bytes each task puts for a PMI barrier at its start, if any.
    puts: int = 0
    #: By task rank: how many tasks' values it could get after each barrier.
    barriers: dict = field(default_factory=lambda: defaultdict(list), repr=False)
    #: The job's output file, if it has one. All nodes see it.
    file: bytearray = field(default_factory=bytearray, repr=False)
    starts: Counter = field(default_factory=Counter)
    #: Every task that was started, with its machine.
    placed: list = field(default_factory=list, repr=False)
    #: How often the first task has run to its end and succeeded.
    completions: int = 0
    #: When each attempt first started or left its barrier anywhere, and the most that another
    #: task was behind.
    first_starts: dict[tuple, float] = field(default_factory=dict, repr=False)
    latest_start: float = 0.0

    def line(self, number):
        return f"{number}".ljust(self.width) + "\n"


class Task:
    """Its program is a generator, which yields seconds to sleep, or an ``End`` to wait on."""

    def __init__(self, world, name, script, environment, ends, cpus, on_exit):
        self.name = name
        self.rank = int(environment["FLUX_TASK_RANK"])
        self.attempt = environment.get("FLUX_JOB_ATTEMPT")
        self.cpus = cpus
        self.status = None
        self.began = self.ended = world.now
        self._world = world
        self._script = script
        self._size = int(environment["FLUX_JOB_SIZE"])
        self._ends = ends
        self._on_exit = on_exit
        self._saving = False
        script.starts[self.rank] += 1
        self._note_delay("start")
        self._program = self._work(fails=not self.rank and script.starts[0] <= script.failures)
        self._resume(self._program)

    def __repr__(self):
        return f"task {self.rank} of {self.name}"

    def signal(self, number):
        if number != signal.SIGTERM or not (self._script.saves or self._script.ignores_sigterm):
            self.exit(number)
        elif self._script.saves and not self._saving and self.status is None:
            self._saving, self._program = True, None
            self._world.after(1, self.exit, 0)

    def exit(self, status):
        if self.status is None:
            self.status, self._program, self.ended = status, None, self._world.now
            for end in self._ends:
                end.close()
            self._on_exit(self)

    def _note_delay(self, point):
        script, now = self._script, self._world.now
        behind = now - script.first_starts.setdefault((self.attempt, point), now)
        script.latest_start = max(script.latest_start, behind)

    def _resume(self, program):
        if program is not self._program:
            return
        try:
            awaited = next(program)
        except StopIteration as end:
            self.exit(end.value << 8)
        except BrokenPipeError:
            self.exit(signal.SIGPIPE)
        else:
            if isinstance(awaited, float):
                self._world.after(awaited, self._resume, program)
            else:
                awaited.on_change = lambda: self._wake(awaited, program)

    def _wake(self, end, program):
        end.on_change = None
        self._world.after(self._world.lag(), self._resume, program)

    def _work(self, fails):
        script, world = self._script, self._world
        if script.puts and not (yield from self._meet_the_others()):
            return 1
        seconds = script.seconds + min(script.seconds, 5) * world.random.random()
        # The last line comes with the exit, and the launcher may see either of them first.
        for number in range(max(script.lines, 1)):
            yield seconds / max(script.lines, 1)
            if script.lines:
                yield from self._write(self._ends[1], script.line(number).encode())
        script.completions += not (fails or self.rank)
        return int(fails)

    def _write(self, end, data):
        while data:
            try:
                data = data[end.write(data) :]
            except BlockingIOError:
                yield end

    def _meet_the_others(self):
        """Returns whether the PMI barrier was passed."""
        starts = range(0, self._script.puts, MAX_PMI_VALUE)
        value = "x" * min(self._script.puts, MAX_PMI_VALUE)
        puts = [format_line("put", key=f"{self.rank}.{at}", value=value) for at in starts]
        replies = yield from self._ask(format_line("init"), *puts, format_line("barrier_in"))
        self._note_delay("barrier")
        if replies[-1]["rc"] != "0":
            return False
        gets = [format_line("get", key=f"{rank}.{starts[-1]}") for rank in range(self._size)]
        replies = yield from self._ask(*gets, format_line("finalize"))
        self._script.barriers[self.rank].append(sum(r.get("value") == value for r in replies))
        return True

    def _ask(self, *requests):
        socket, replies = self._ends[3], b""
        yield from self._write(socket, b"".join(requests))
        while replies.count(b"\n") < len(requests):
            try:
                if not (more := socket.read(1 << 16)):
                    raise BrokenPipeError
                replies += more
            except BlockingIOError:
                yield socket
        return list(map(parse_line, replies.splitlines()))
