"""Standard input for a launch's tasks.

Every task gets a copy. The sender is held back only when some task is far behind, so that tasks
which never read, like most of an MPI job's, do not hold up the others on input of ordinary size.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from flux_common.formats.idset import IDset
from flux_common.protocol.launcher import InputTaken, Report, Start
from flux_launcher.guard import GuardedLoop
from flux_launcher.seam import Descriptors

_MAX_LAG = 32 << 20


@dataclass(slots=True, eq=False)
class _Feed:
    descriptor: int
    chunks: deque[memoryview] = field(default_factory=deque)
    backlog: int = 0
    ending: bool = False
    watched: bool = False
    mid_line: bool = False


@dataclass(eq=False)
class Input:
    _start: Start
    _loop: GuardedLoop
    _os: Descriptors
    _report: Callable[[Report], None]
    _feeds: dict[int, _Feed] = field(default_factory=dict)
    _unanswered: int = 0

    def add(self, task_rank: int, descriptor: int) -> None:
        self._os.set_blocking(descriptor, False)
        self._feeds[task_rank] = _Feed(descriptor)

    def send(self, data: bytes, end: bool, ranks: str | None) -> None:
        """Tasks that are not among ``ranks`` get the end of input."""
        chosen = None if ranks is None else IDset(ranks)
        self._unanswered += 1
        for rank, feed in list(self._feeds.items()):
            included = chosen is None or rank in chosen
            if included and data and not feed.ending:
                feed.chunks.append(memoryview(data))
                feed.backlog += len(data)
                feed.mid_line = not data.endswith((b"\n", b"\r"))
            if (end or not included) and not feed.ending:
                feed.ending = True
                if self._os.isatty(feed.descriptor):
                    # Closing tells a terminal's reader nothing. A first ctrl-D only ends a line.
                    feed.chunks.append(memoryview(b"\x04" * (1 + feed.mid_line)))
            self._write(rank, feed)
        self._answer()

    def close(self, task_rank: int) -> None:
        if feed := self._feeds.pop(task_rank, None):
            self._loop.unwatch(feed.descriptor)
            self._os.close(feed.descriptor)
            self._answer()

    def laggards(self) -> list[int]:
        """The tasks that hold the sender back."""
        return [rank for rank, feed in self._feeds.items() if feed.backlog > _MAX_LAG]

    def _write(self, rank: int, feed: _Feed) -> None:
        try:
            while feed.chunks:
                written = self._os.write(feed.descriptor, feed.chunks[0])
                feed.backlog -= written
                if rest := feed.chunks.popleft()[written:]:
                    feed.chunks.appendleft(rest)
        except BlockingIOError:
            pass
        except OSError:
            feed.chunks.clear()
            feed.ending = True
        if feed.ending and not feed.chunks:
            self.close(rank)
        elif feed.watched != bool(feed.chunks):
            feed.watched = not feed.watched
            if feed.watched:
                self._loop.watch(feed.descriptor, partial(self._writable, rank, feed), True)
            else:
                self._loop.unwatch(feed.descriptor)

    def _writable(self, rank: int, feed: _Feed) -> None:
        self._write(rank, feed)
        self._answer()

    def _answer(self) -> None:
        while self._unanswered and not self.laggards():
            self._report(InputTaken(self._start.serial))
            self._unanswered -= 1
