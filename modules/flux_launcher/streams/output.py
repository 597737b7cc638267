"""The output of a launch's tasks, on its way to the KVS, to files, or to another node.

A launch's *window* is how much output may have been read and not yet stored. When it is full we
stop reading, and the tasks wait in their writes, as they would at a slow terminal.
"""

from collections import deque
from collections.abc import Callable, Sized
from dataclasses import dataclass
from functools import partial

from flux_common.formats import eventlog
from flux_common.formats.eventlog import data_event
from flux_common.formats.jobspec.program import Destination
from flux_common.formats.labels import Labeller
from flux_common.protocol.launcher import CREDIT_STEP, OutputEvents, Relay, Report, Start
from flux_launcher.guard import GuardedLoop
from flux_launcher.seam import Clock, Descriptors

_READ_SIZE = 1 << 16
_MAX_LINE = 1 << 16
_MAX_DRAINED = 1 << 20
# This is divided among a node's launches, or among a job's nodes if those are more.
_SHARED_WINDOW = 8 << 20
_MIN_WINDOW, _MAX_WINDOW = 2 * CREDIT_STEP, 2 << 20


@dataclass(slots=True, eq=False)
class Pipe:
    descriptor: int
    stream: str
    task_rank: int
    destination: Destination
    #: The open file that it goes to, if that is on this node.
    file: int | None
    #: Whether, without such a file, it is sent on as it is and not as events for the KVS.
    relayed: bool
    #: Whether the descriptor is the master of a terminal.
    terminal: bool = False
    partial_line: bytes = b""


@dataclass(eq=False)
class Output:
    _start: Start
    _loop: GuardedLoop
    _os: Descriptors
    _report: Callable[[Report], None]
    _clock: Clock
    #: The node's launches. The more there are, the smaller is the window.
    _launches: Sized
    #: Called when ``done`` may have become true.
    _on_progress: Callable[[], None]
    _on_write_error: Callable[[int, OSError], None]

    def __post_init__(self) -> None:
        self._pipes: dict[Pipe, None] = {}
        self._in_flight = 0
        self.paused = self.writing = False
        self._labeller = Labeller()
        self._writes: deque[tuple[int, bytes, Callable[[int], None]]] = deque()
        self._broken_files: set[int] = set()
        self._muted: tuple[str, ...] = ()
        #: When each task last wrote anything.
        self.last_heard: dict[int, float] = {}

    @property
    def done(self) -> bool:
        return not (self._pipes or self.writing)

    def add(self, pipe: Pipe) -> None:
        self._pipes[pipe] = None
        if not self.paused:
            self._loop.watch(pipe.descriptor, partial(self._read, pipe))

    def log(self, name: str, context: dict[str, object]) -> None:
        self._report_events(eventlog.line(self._clock.time(), name, context).encode())

    def mute(self, stream: str) -> None:
        self._muted += (stream,)

    def resize(self, rows: int, columns: int) -> None:
        for pipe in self._pipes:
            if pipe.terminal:
                self._os.resize_terminal(pipe.descriptor, rows, columns)

    def credit(self, size: int) -> None:
        self._in_flight -= size
        if self.paused and not self._window_is_full():
            self.paused = False
            for pipe in self._pipes:
                self._loop.watch(pipe.descriptor, partial(self._read, pipe))

    def read_waiting(self) -> None:
        """Read once from each pipe that has something, without waiting for the loop to."""
        pipes = {pipe.descriptor: pipe for pipe in self._pipes}
        for descriptor, _ in self._os.poll(pipes):
            if not self.paused and pipes[descriptor] in self._pipes:
                self._read(pipes[descriptor])

    def abandon(self) -> None:
        """Wait no longer for whoever keeps the pipes open."""
        for pipe in list(self._pipes):
            self._drain(pipe)

    def discard(self) -> None:
        """After a fault: what has not been passed on is dropped."""
        self._writes.clear()
        for pipe in list(self._pipes):
            self._close(pipe)

    def hang_up(self, pipe: Pipe) -> None:
        """A terminal ends with its task, as at a logout."""
        if pipe in self._pipes:
            self._drain(pipe)

    def _drain(self, pipe: Pipe) -> None:
        self._os.set_blocking(pipe.descriptor, False)
        data = pipe.partial_line
        while len(data) < _MAX_DRAINED and (fresh := self._take(pipe)):
            data += fresh
        for start in range(0, len(data), _READ_SIZE):
            self._pass_on(pipe, data[start : start + _READ_SIZE])
        self._close(pipe)

    def write(self, file: int, data: bytes, on_written: Callable[[int], None]) -> None:
        self._writes.append((file, data, on_written))
        if not self.writing:
            self._write_waiting()

    def _window_is_full(self) -> bool:
        part = _SHARED_WINDOW // max(len(self._launches), self._start.nnodes)
        return self._in_flight >= max(_MIN_WINDOW, min(_MAX_WINDOW, part))

    def _take(self, pipe: Pipe) -> bytes | None:
        """Returns None when there is nothing yet."""
        try:
            return self._os.read(pipe.descriptor, _READ_SIZE)
        except BlockingIOError:
            return None
        except OSError:
            return b""  # This is how a terminal ends.

    def _read(self, pipe: Pipe) -> None:
        if (fresh := self._take(pipe)) is None:
            return
        if fresh:
            self.last_heard[pipe.task_rank] = self._clock.time()
        data, pipe.partial_line = pipe.partial_line + fresh, b""
        if fresh and pipe.destination.by_line:
            end = data.rfind(b"\n") + 1
            if len(data) - end < _MAX_LINE:
                data, pipe.partial_line = data[:end], data[end:]
        if data:
            self._pass_on(pipe, data)
        if not fresh:
            self._close(pipe)
            self._on_progress()
        elif self._window_is_full():
            self.paused = True
            for each in self._pipes:
                self._loop.unwatch(each.descriptor)

    def _close(self, pipe: Pipe) -> None:
        del self._pipes[pipe]
        self._loop.unwatch(pipe.descriptor)
        self._os.close(pipe.descriptor)

    def _pass_on(self, pipe: Pipe, data: bytes) -> None:
        if pipe.file is None and not pipe.relayed:
            if pipe.stream not in self._muted:
                line = data_event(self._clock.time(), pipe.stream, pipe.task_rank, data)
                self._report_events(line, pipe.stream, len(data))
            return
        if pipe.destination.label:
            data = self._labeller.labelled(pipe, b"%d: " % pipe.task_rank, data)
        self._in_flight += len(data)
        if pipe.file is None:
            self._report(Relay(self._start.serial, pipe.stream, data))
        else:
            self.write(pipe.file, data, self.credit)

    def _report_events(self, lines: bytes, stream: str = "", size: int = 0) -> None:
        self._in_flight += len(lines)
        self._report(OutputEvents(self._start.serial, lines, stream, size))

    def _write_waiting(self) -> None:
        writes, self._writes = self._writes, deque()
        self.writing = True

        def write_all() -> None:
            try:
                for file, data, _ in writes:
                    self._write_whole(file, data)
            finally:
                self._loop.post(written)

        def written() -> None:
            self.writing = False
            for _, data, on_written in writes:
                on_written(len(data))
            if self._writes:
                self._write_waiting()
            self._on_progress()

        self._loop.blocking(write_all)

    def _write_whole(self, file: int, data: bytes) -> None:
        try:
            rest = memoryview(data)
            while rest and file not in self._broken_files:
                rest = rest[self._os.write(file, rest) :]
        except OSError as error:
            self._broken_files.add(file)
            self._loop.post(self._on_write_error, file, error)
