"""Where calls go and how many workers there are, with made-up workers and a made-up clock."""

import random
from collections import Counter, deque

import pytest

from flux.functions._scaling import Scaling
from flux.functions._scheduler import RECALL_SECONDS, SILENCE_SECONDS, Call, Scheduler


class Bench:
    """Records what the scheduler asks for."""

    def __init__(self, workers):
        self.scheduler = Scheduler(self)
        self.now = 0.0
        self.calls = []
        self.asked = []
        for number in range(workers):
            self.scheduler.add_worker(number, 0.0)

    def begin(self, call):
        return True

    def send(self, worker, calls):
        self.asked.append(("send", worker, [call.id for call in calls]))

    def recall(self, worker):
        self.asked.append(("recall", worker, None))

    def kill(self, worker):
        self.asked.append(("kill", worker, None))

    def timed_out(self, call):
        self.asked.append(("timed out", None, call.id))

    def gave_up(self, call, how):
        self.asked.append(("gave up", None, call.id))

    def add(self, count, retries=1, time_limit=None):
        for _ in range(count):
            self.calls.append(Call(len(self.calls), "f", 10, retries, time_limit, None))
            self.scheduler.add(self.calls[-1])

    def step(self, seconds=0.0):
        self.now += seconds
        self.scheduler.step(self.now)
        self.scheduler.check_invariants()
        asked, self.asked = self.asked, []
        return asked

    def finish(self, worker, ids, seconds=0.0):
        return [call.id for call in self.scheduler.finished(worker, ids, seconds, self.now)]

    def measure(self, seconds):
        """Run call 0, so that its kind has an estimate."""
        self.add(1)
        ((_, worker, ids),) = self.step()
        self.finish(worker, ids, seconds)


@pytest.mark.parametrize("measured", [False, True])
def test_a_call_that_may_be_long_goes_by_itself_to_an_idle_worker(measured):
    bench = Bench(2)
    if measured:
        bench.measure(1.0)
    bench.add(10)
    assert [len(ids) for _, _, ids in bench.step()] == [1, 1]
    assert bench.step(100) == []


def test_batches_follow_the_measured_duration():
    bench = Bench(1)
    bench.measure(1 / 1024)
    bench.add(100)
    assert [len(ids) for _, _, ids in bench.step()] == [6, 6]


def test_calls_behind_a_long_one_are_taken_back():
    bench = Bench(1)
    bench.measure(0)
    bench.add(4)
    assert bench.step() == [("send", 0, [1, 2, 3, 4])]
    bench.scheduler.add_worker(1, bench.now)
    assert bench.step(RECALL_SECONDS) == [("recall", 0, None)]
    bench.scheduler.returned(0, [2, 3, 4], bench.now)
    assert bench.step() == [("send", 1, [2, 3]), ("send", 1, [4])]


def test_a_silent_workers_calls_are_copied_and_the_second_result_is_ignored():
    bench = Bench(1)
    bench.measure(0)
    bench.add(2)
    bench.step()
    assert bench.step(RECALL_SECONDS) == [("recall", 0, None)]
    assert bench.step(2 * SILENCE_SECONDS) == []
    bench.scheduler.add_worker(1, bench.now)
    assert bench.step(SILENCE_SECONDS) == [("send", 1, [1])]
    assert bench.finish(1, [1]) == [1]
    assert bench.finish(0, [1, 2]) == [2]
    assert bench.step() == []


def test_the_copy_of_the_call_that_silences_a_worker_does_not_hold_up_the_rest():
    bench = Bench(1)
    bench.measure(0)
    bench.add(3)
    bench.step()
    bench.step(RECALL_SECONDS)
    bench.scheduler.add_worker(1, bench.now)
    assert bench.step(2 * SILENCE_SECONDS) == [("send", 1, [1])]
    bench.finish(1, [1])
    assert bench.step() == [("send", 1, [2])]
    assert bench.step(2 * SILENCE_SECONDS) == [("kill", 1, None)]
    bench.scheduler.add_worker(2, bench.now)
    assert bench.step() == [("send", 2, [3])]
    bench.finish(2, [3])
    assert bench.step(2 * SILENCE_SECONDS) == []


def test_a_time_limit_counts_from_the_start_of_the_call():
    bench = Bench(0)
    bench.add(1, time_limit=5)
    assert bench.step(100) == []
    bench.scheduler.add_worker(0, bench.now)
    bench.step()
    assert bench.step(4) == []
    assert bench.step(1) == [("timed out", None, 0), ("kill", 0, None)]


@pytest.mark.parametrize("seed", range(40))
def test_every_call_ends_once_and_only_the_deadly_ones_fail(seed):
    chance, bench = random.Random(seed), Bench(3)
    scheduler = bench.scheduler
    bench.add(80, retries=seed % 3)
    deadly, aborted = set(chance.sample(range(80), 3)), set()
    batches = {number: deque() for number in range(3)}
    unsent = {number: [] for number in range(3)}
    recalled, results, failures, newest = set(), Counter(), Counter(), 2

    def flush(worker):
        if unsent[worker]:
            results.update(bench.finish(worker, unsent[worker], chance.choice([0, 0, 0, 0.01])))
            unsent[worker] = []

    def replace(worker):
        nonlocal newest
        newest += 1
        del batches[worker]
        batches[newest], unsent[newest] = deque(), []
        scheduler.add_worker(newest, bench.now)

    for _ in range(5000):
        for what, worker, detail in bench.step(chance.choice([0, 0, 0, 0.001, 0.06, 3])):
            if what == "send":
                batches[worker].append(deque(detail))
            elif what == "recall":
                recalled.add(worker)
            elif what == "kill":
                replace(worker)
            else:
                failures[detail] += 1
        if all(call.done for call in bench.calls):
            break
        worker, luck = chance.choice(list(batches)), chance.random()
        if luck < 0.01 and not (call := chance.choice(bench.calls)).done:
            aborted.add(call.id)
            scheduler.abort(call)
        elif luck < 0.3 and worker in recalled:
            recalled.remove(worker)
            flush(worker)
            scheduler.returned(worker, [n for batch in batches[worker] for n in batch], bench.now)
            batches[worker].clear()
        elif batches[worker]:
            if (number := batches[worker][0].popleft()) in deadly:
                scheduler.remove_worker(worker, "died")
                replace(worker)
                continue
            unsent[worker].append(number)
            if not batches[worker][0]:
                batches[worker].popleft()
                flush(worker)
    assert failures == Counter(deadly - aborted)
    assert results == Counter(set(range(80)) - deadly - aborted)


def test_waiting_jobs_double_as_workers_start_and_never_outnumber_the_calls():
    scaling = Scaling(None)
    assert scaling.to_submit(1000, 0, 0, 0, 0) == 8
    assert scaling.to_submit(1000, 8, 0, 0, 0) == 0
    assert scaling.to_submit(1000, 10, 20, 80, 0) == 90
    assert scaling.to_submit(3, 1, 1, 50, 0) == 1
    assert Scaling(5).to_submit(1000, 1, 1, 1, 0) == 2


def test_calls_fail_after_three_rounds_of_failed_starts_unless_a_worker_runs():
    scaling = Scaling(None)
    for round in range(3):
        assert scaling.give_up(0) is None
        for _ in range(8):
            scaling.failed(round, "no Python", round)
        assert scaling.to_submit(9, 0, 0, 0, round) == 0
    assert scaling.give_up(1) is None
    assert scaling.give_up(0) == "no Python"
    assert scaling.to_submit(9, 0, 0, 0, 2) == 8
