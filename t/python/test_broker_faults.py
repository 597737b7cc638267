"""Real brokers are killed and paused. Rank 0 is above 1 and 2, and 1 is above 3 and 4."""

import errno
import os
import signal
import time

import psutil
import pytest
from waiting import assert_ends

import flux.job
from flux.constants import FLUX_RPC_STREAMING
from flux_common.protocol.membership import decoded_change

TREE = ("-s5", "-Stbon.topo=kary:2")
SHORT_TIMEOUT = "-Stbon.peer-timeout=5s"
# Prints its pid, then each line of a pipe, so that the test says when it goes on and when it ends.
# It opens the pipe first: one that the test has closed by then would have lost its lines.
RELAY = 'exec <"$0"; echo $$; exec cat'


class Task:
    """A job of one task on a chosen rank, watched from rank 0."""

    def __init__(self, instance, handle, rank, *options):
        self._handle = handle
        self._path = instance.directory / f"pipe-{rank}"
        os.mkfifo(self._path)
        self._pipe = os.open(self._path, os.O_RDWR)
        command = ("sh", "-c", RELAY, self._path)
        self.id = flux.job.JobID(
            instance.flux("submit", f"--requires=rank:{rank}", *options, *command)
        )
        self._output = (
            event.context["data"]
            for event in flux.job.event_watch(handle, self.id, "guest.output")
            if "data" in event.context
        )
        self.process = psutil.Process(int(self.next_output()))

    def next_output(self):
        return next(self._output)

    def say(self, text):
        os.write(self._pipe, text.encode())

    def end(self):
        """Returns the rest of the output."""
        os.close(self._pipe)
        return "".join(self._output)

    def events(self):
        return list(flux.job.event_watch(self._handle, self.id))

    def assert_undisturbed(self):
        events = self.events()
        assert [event.name for event in events] == [
            *("submit", "validate", "depend", "priority", "alloc", "start"),
            *("finish", "release", "free", "clean"),
        ]
        assert events[6].context["status"] == 0

    def exception(self):
        (context,) = [event.context for event in self.events() if event.name == "exception"]
        return context


def assert_unreachable(future):
    with pytest.raises(OSError) as raised:
        future.get()
    assert raised.value.errno == errno.EHOSTUNREACH


def await_parents(handle, wanted):
    """Wait until exactly these ranks are up, each attached to the parent given."""
    parents, changes = {}, handle.rpc("overlay.members", None, 0, FLUX_RPC_STREAMING)
    while parents != {0: None, **wanted}:
        change = decoded_change(changes.get())
        changes.reset()
        for rank in [*change.lost, *change.detached]:
            parents.pop(rank, None)
        parents |= {rank: info.parent for rank, info in change.up.items()}
    changes.cancel()


def lines(first, last):
    return "".join(f"{number}\n" for number in range(first, last))


def test_a_killed_leaf_takes_only_its_own_jobs_with_it(start):
    instance = start(*TREE, "--test-hosts=node[0-4]")
    with instance.connect() as handle:
        doomed, neighbour = Task(instance, handle, 4), Task(instance, handle, 3)
        waiting = handle.rpc("log.dmesg", {"follow": True, "new": True}, 4, FLUX_RPC_STREAMING)
        waiting.get()
        waiting.reset()
        os.kill(instance.broker_pid(4), signal.SIGKILL)

        assert_ends(doomed.process)
        assert doomed.exception()["type"] == "node-failure"
        assert "node4 (rank 4)" in doomed.exception()["note"]
        assert_unreachable(waiting)
        assert_unreachable(handle.rpc("broker.ping", None, 4))
        neighbour.say("still here\n")
        assert neighbour.end() == "still here\n"
        neighbour.assert_undisturbed()
    assert sorted(instance.flux("run", "-N4", "flux", "getattr", "rank").split()) == list("0123")
    assert instance.stop() == 0


def test_a_job_that_asked_for_a_retry_moves_from_a_killed_node(start):
    instance = start(*TREE)
    script = (
        'test "$(flux getattr rank)" = 4 || { kill -9 "$(flux getattr broker.pid)"; sleep 99; }'
    )
    instance.flux("resource", "drain", "4")
    job = instance.flux("submit", "--retries=1", "--requires=rank:3-4", "sh", "-c", script)
    instance.flux("job", "wait-event", job, "retry")
    instance.flux("resource", "undrain", "4")
    instance.flux("job", "status", job)


def test_jobs_below_a_killed_inner_broker_finish_with_all_their_output(start):
    instance = start(*TREE)
    with instance.connect() as handle, instance.connect(3) as below:
        tasks = [Task(instance, handle, rank) for rank in (3, 4)]
        below.event_subscribe("numbered")
        inner = psutil.Process(instance.broker_pid(1))
        # Paused first, so that it dies with output and events that it has not passed on.
        inner.suspend()
        for number in range(100):
            handle.rpc("event.publish", {"topic": "numbered", "payload": {"n": number}}).get()
            for task in tasks:
                task.say(lines(number * 50, number * 50 + 50))
        passing = below.rpc("broker.ping", None, 0)
        below.rpc("broker.ping").get()
        inner.kill()
        for task in tasks:
            task.say(lines(5000, 6000))

        for task in tasks:
            assert task.end() == lines(0, 6000)
            task.assert_undisturbed()
        assert_unreachable(passing)
        assert [below.event_recv().payload["n"] for _ in range(100)] == list(range(100))
        await_parents(handle, {2: 0, 3: 0, 4: 0})
    assert sorted(instance.flux("run", "-N4", "flux", "getattr", "rank").split()) == list("0234")
    assert instance.stop() == 0


def await_heartbeats(handle, count):
    handle.event_subscribe("heartbeat.pulse")
    for _ in range(count):
        handle.event_recv()


def test_a_pause_within_the_timeout_loses_and_repeats_nothing(start):
    instance = start(*TREE)
    with instance.connect() as handle:
        tasks = [Task(instance, handle, rank) for rank in (1, 3)]
        inner = psutil.Process(instance.broker_pid(1))
        inner.suspend()
        answers = [handle.rpc("broker.ping", {"n": n}, 3) for n in range(2000)]
        for task in tasks:
            task.say(lines(0, 5000))
        await_heartbeats(handle, 2)
        assert not answers[0].is_ready()
        inner.resume()

        assert [answer.get()["n"] for answer in answers] == list(range(2000))
        for task in tasks:
            assert task.end() == lines(0, 5000)
            task.assert_undisturbed()
        await_parents(handle, {1: 0, 2: 0, 3: 1, 4: 1})


def test_a_pause_past_the_timeout_loses_that_rank_alone_and_it_exits_on_waking(start):
    instance = start(*TREE, SHORT_TIMEOUT)
    with instance.connect() as handle:
        doomed, below = Task(instance, handle, 1), Task(instance, handle, 3)
        inner = psutil.Process(instance.broker_pid(1))
        inner.suspend()
        below.say("meanwhile\n")

        assert_unreachable(handle.rpc("broker.ping", None, 1))
        assert "(rank 1): its broker was lost: it stopped answering" in doomed.exception()["note"]
        assert below.end() == "meanwhile\n"
        below.assert_undisturbed()
        await_parents(handle, {2: 0, 3: 0, 4: 0})
        inner.resume()
        assert_ends(inner, doomed.process)
    assert sorted(instance.flux("run", "-N4", "flux", "getattr", "rank").split()) == list("0234")


def test_an_instance_that_is_suspended_as_a_whole_loses_nobody(start):
    instance = start(*TREE, SHORT_TIMEOUT)
    with instance.connect() as handle:
        task = Task(instance, handle, 3)
        brokers = [psutil.Process(instance.broker_pid(rank)) for rank in range(5)]
        for broker in brokers:
            broker.suspend()
        time.sleep(6)  # The length of the pause is what is tested.
        for broker in brokers:
            broker.resume()
        task.say("awake\n")
        assert task.end() == "awake\n"
        task.assert_undisturbed()
        await_parents(handle, {1: 0, 2: 0, 3: 1, 4: 1})
