"""Decides which worker runs which call. It does no I/O, and is told the time.

A worker runs its calls in the order in which it got them. Calls that are known to be short go in
batches, and a worker gets a second batch before it has finished the first. Any other call goes by
itself, to an idle worker. If a worker turns out to be slow, the calls that it has not started are
recalled.

A worker reports at the end of each batch, so when it dies we know the call that it was running only
if that one went by itself. Otherwise nobody is blamed, and its calls are run again one at a time.
"""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

#: A batch is this much work, which hides the cost of its messages.
BATCH_SECONDS = 0.005
MAX_BATCH_CALLS = 256
MAX_BATCH_BYTES = 256 << 10
#: A worker that still has calls to start, this long after it got the last ones, gives them back.
RECALL_SECONDS = 0.05
#: A call that holds Python's global lock keeps its worker from answering a recall. After this long
#: the worker's calls are given to idle workers as well.
SILENCE_SECONDS = 2.0
_MAX_ESTIMATES = 4096


@dataclass(slots=True, eq=False)
class Call:
    id: int
    #: Calls of one kind are expected to take equally long.
    kind: str
    #: The bytes that it adds to a batch.
    size: int
    retries: int
    time_limit: float | None
    #: The rest of the call, which is of no concern here.
    content: Any
    #: Whether it must go by itself.
    alone: bool = False
    #: Whether it was last sent together with others.
    batched: bool = False
    deaths: int = 0
    #: How many hold it, of the queue and the workers.
    holders: int = 0
    done: bool = False
    #: Whether a worker that runs it is to be killed.
    aborted: bool = False


@dataclass(slots=True, eq=False)
class Worker:
    number: int
    #: When it began its first call, or became idle.
    since: float
    calls: dict[int, Call] = field(default_factory=dict)
    #: The size of the last batch that it got, and when that was.
    last_batch: int = 0
    supplied_at: float = 0.0
    #: When it was sent a recall that it has not answered.
    recalled_at: float | None = None
    #: Whether it must become idle before it gets more, as after a recall.
    slow: bool = False

    @property
    def running(self) -> Call | None:
        return next(iter(self.calls.values()), None)


class Actions(Protocol):
    """What the scheduler has done for it. None of these may call the scheduler."""

    def begin(self, call: Call) -> bool:
        """Say whether a call that is about to be sent is still wanted."""

    def send(self, worker: int, calls: list[Call]) -> None: ...
    def recall(self, worker: int) -> None: ...
    def kill(self, worker: int) -> None: ...
    def timed_out(self, call: Call) -> None: ...
    def gave_up(self, call: Call, how: str) -> None: ...


class Scheduler:
    def __init__(self, actions: Actions) -> None:
        self.queue: deque[Call] = deque()
        self.workers: dict[int, Worker] = {}
        #: The idle workers. The last to become idle is used first, so that spare ones can retire.
        self.idle: dict[int, Worker] = {}
        #: The busy workers that have room for another batch.
        self._hungry: dict[int, Worker] = {}
        self._actions = actions
        self._estimates: dict[str, float] = {}
        #: When ``step`` next has to look at every worker.
        self.next_check = math.inf

    def add(self, call: Call) -> None:
        call.alone = call.alone or call.time_limit is not None
        call.holders += 1
        self.queue.append(call)

    def add_worker(self, number: int, now: float) -> None:
        self.workers[number] = self.idle[number] = Worker(number, now)

    def suspend(self, number: int) -> None:
        """Send nothing more to a worker that has gone, while we find out why."""
        self.idle.pop(number, None)
        self._hungry.pop(number, None)

    def remove_worker(self, number: int, how: str | None) -> None:
        """``how`` says how it died. Without it, the end is no call's fault."""
        if not (worker := self.workers.pop(number, None)):
            return
        self.suspend(number)
        if how is not None and (running := worker.running):
            if running.batched:
                for call in worker.calls.values():
                    call.alone = True
            elif not running.done:
                running.alone = True
                running.deaths += 1
                if running.deaths > running.retries:
                    running.done = True
                    self._actions.gave_up(running, how)
        self._release(worker.calls.values())

    def finished(self, number: int, ids: list[int], seconds: float, now: float) -> list[Call]:
        """Takes a worker's results, and returns the calls for which they are the first."""
        worker = self.workers[number]
        calls = [worker.calls.pop(id) for id in ids]
        if len(self._estimates) > _MAX_ESTIMATES:
            self._estimates.clear()
        each = seconds / len(calls)
        for kind in {call.kind for call in calls}:
            # One slow call counts at once, but it takes several quick ones to earn large batches.
            self._estimates[kind] = max(each, (each + self._estimates.get(kind, each)) / 2)
        fresh = [call for call in calls if not call.done]
        for call in calls:
            call.done = True
            call.holders -= 1
        worker.since = now
        self._file(worker)
        return fresh

    def returned(self, number: int, ids: list[int], now: float) -> None:
        worker = self.workers[number]
        worker.recalled_at = None
        self._release([worker.calls.pop(id) for id in ids])
        if not worker.calls:
            worker.since = now
        self._file(worker)

    def abort(self, call: Call) -> None:
        call.done = call.aborted = True
        self.next_check = 0.0

    def take_waiting(self) -> list[Call]:
        """Empty the queue, for calls that will never get a worker."""
        calls = [call for call in self.queue if not call.done]
        for call in self.queue:
            call.done = True
            call.holders -= 1
        self.queue.clear()
        return calls

    def step(self, now: float) -> None:
        """Act on all that has changed. Call it after any change, and at ``next_check``."""
        if now >= self.next_check:
            self.next_check = math.inf
            for worker in list(self.workers.values()):
                self._check(worker, now)
        queue = self.queue
        while queue:
            if queue[0].done:
                queue.popleft().holders -= 1
            elif self.idle:
                self._supply(next(reversed(self.idle.values())), now)
            elif self._hungry and self._is_short(queue[0]):
                worker = self._hungry.pop(next(iter(self._hungry)))
                if now - worker.since < RECALL_SECONDS:
                    self._supply(worker, now)
            else:
                break

    def _is_short(self, call: Call) -> bool:
        # A call that a silent worker holds must not go to that worker again.
        if call.alone or call.holders > 1:
            return False
        return self._estimates.get(call.kind, math.inf) < BATCH_SECONDS

    def _supply(self, worker: Worker, now: float) -> None:
        queue, batch, seconds, size = self.queue, list[Call](), 0.0, 0
        most = min(MAX_BATCH_CALLS, math.ceil(len(queue) / len(self.workers)))
        while queue and len(batch) < most and seconds < BATCH_SECONDS and size < MAX_BATCH_BYTES:
            call = queue[0]
            short = self._is_short(call)
            if not short and (batch or worker.calls):
                break
            queue.popleft()
            if call.done or not self._actions.begin(call):
                call.done = True
                call.holders -= 1
                continue
            batch.append(call)
            seconds += self._estimates[call.kind] if short else math.inf
            size += call.size
        if not batch:
            return
        if not worker.calls:
            worker.since = now
        for call in batch:
            call.batched = len(batch) > 1 or (call.holders > 1 and call.batched)
            worker.calls[call.id] = call
        worker.last_batch, worker.supplied_at = len(batch), now
        worker.slow = seconds == math.inf
        self._actions.send(worker.number, batch)
        self._file(worker)

    def _file(self, worker: Worker) -> None:
        """Note what a worker has room for, and when it must be looked at."""
        self.suspend(worker.number)
        running = worker.running
        if worker.recalled_at is None:
            if not running:
                self.idle[worker.number] = worker
            elif not worker.slow and len(worker.calls) <= worker.last_batch:
                self._hungry[worker.number] = worker
        if running and running.aborted:
            self.next_check = 0.0
        elif running and running.time_limit is not None:
            self._check_at(worker.since + running.time_limit)
        elif len(worker.calls) > 1:
            self._check_at(worker.supplied_at + RECALL_SECONDS)

    def _check_at(self, time: float) -> None:
        self.next_check = min(self.next_check, time)

    def _check(self, worker: Worker, now: float) -> None:
        if not (running := worker.running) or worker.number not in self.workers:
            return
        if running.time_limit is not None and not running.done:
            if now < (deadline := worker.since + running.time_limit):
                self._check_at(deadline)
            else:
                running.done = running.aborted = True
                self._actions.timed_out(running)
        if running.aborted:
            self._actions.kill(worker.number)
            self.remove_worker(worker.number, None)
        elif worker.recalled_at is not None:
            if now >= worker.recalled_at + SILENCE_SECONDS:
                self._work_around(worker, now)
            self._check_at(now + SILENCE_SECONDS / 4)
        elif len(worker.calls) > 1:
            if now >= worker.supplied_at + RECALL_SECONDS:
                worker.recalled_at, worker.slow = now, True
                self.suspend(worker.number)
                self._actions.recall(worker.number)
            self._check_at(max(worker.supplied_at + RECALL_SECONDS, now + BATCH_SECONDS))

    def _work_around(self, silent: Worker, now: float) -> None:
        """Have others run a silent worker's calls, except the one that keeps it silent.

        In a batch we cannot tell which that is, until it is the first left and its copy is slow
        too. That copy is then killed, or it would hold up the remaining ones in its turn.
        """
        if not (calls := [call for call in silent.calls.values() if not call.done]):
            return
        first = calls[0]
        if first.holders > 1 and first.batched:
            for other in list(self.workers.values()):
                is_copy = other is not silent and list(other.calls.values()) == [first]
                if is_copy and now >= other.since + SILENCE_SECONDS:
                    first.batched = False
                    self._actions.kill(other.number)
                    self.remove_worker(other.number, None)
        for call in reversed(calls) if self.idle else ():
            if call.holders == 1 and (call.batched or call is not first):
                call.holders += 1
                self.queue.appendleft(call)

    def _release(self, calls: Iterable[Call]) -> None:
        """Put the calls that nobody else holds back at the front of the queue."""
        for call in reversed(list(calls)):
            if call.holders == 1 and not call.done:
                self.queue.appendleft(call)
            else:
                call.holders -= 1

    def check_invariants(self) -> None:
        """For tests: the counts are right, and no call waits in the queue while a worker idles."""
        held = [*self.queue, *(c for w in self.workers.values() for c in w.calls.values())]
        assert all(call.holders == held.count(call) for call in held)
        assert not (self.queue and self.idle)
        assert not any(worker.calls for worker in self.idle.values())
        assert all(len(w.calls) <= 2 * MAX_BATCH_CALLS for w in self.workers.values())
