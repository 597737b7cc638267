"""Whoever writes can be made to wait, and whoever does not read is told so."""

import asyncio
import collections
import errno
import itertools
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from waiting import until

import flux.aio
import flux.job
import flux.kvs
from flux.constants import FLUX_MSGTYPE_REQUEST, FLUX_RPC_NORESPONSE
from flux_common.protocol.wire import MAX_BACKLOG

MIB = 1 << 20
PIECE = "x" * (64 << 10)
#: This many pieces are more than any buffer may hold.
PIECES = 3 * MAX_BACKLOG // 2 // len(PIECE)
CHAIN = ("-s3", "-Stbon.topo=kary:1")


@contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def peak_memory(pid):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


@contextmanager
def growing_less_than(limit, instance, *ranks):
    before = {pid: peak_memory(pid) for pid in map(instance.broker_pid, ranks)}
    yield
    growth = [peak_memory(pid) - size for pid, size in before.items()]
    assert max(growth) < limit, growth


class Flood:
    """Calls ``write(handle, number)`` again and again on a thread, and keeps what it returns."""

    def __init__(self, handle, write, count=PIECES):
        self.results = []
        self._handle = handle
        pool = ThreadPoolExecutor(1)
        self._done = pool.submit(
            lambda: [self.results.append(write(handle, n)) for n in range(count)]
        )
        pool.shutdown(wait=False)

    def until_held(self):
        """Nothing tells that a writer waits, but that its socket stays full."""
        before = None
        while before != (now := len(self.results)) or not self._handle._connection.unsent:
            before = now
            assert not self._done.done(), self._done.exception() or "it never had to wait"
            time.sleep(0.3)
        return now

    def finish(self):
        self._done.result(120)
        return self.results


def run_true(handle):
    jobid = flux.job.submit(handle, flux.job.JobspecV1.from_command(["true"]))
    assert flux.job.result_async(handle, jobid).wait_for(60).get_info().result == "COMPLETED"


def commit(handle, number):
    transaction = flux.kvs.KVSTxn(handle)
    transaction.put(f"flood.{number}", PIECE)
    return transaction.commit_async()


def publish(handle, number):
    handle.event_send("flood", {"number": number, "pad": PIECE})


def ask(handle, number):
    return handle.rpc("slow.work", {"number": number, "pad": PIECE})


def serve(server, count, on_request=lambda: None):
    """Answer so many requests, and return their numbers."""
    seen = []

    def work(handle, _watcher, message, _args):
        on_request()
        seen.append(message.payload["number"])
        handle.respond(message)
        if len(seen) == count:
            handle.reactor_stop()

    with server.msg_watcher_create(work, FLUX_MSGTYPE_REQUEST, "slow.work"):
        server.reactor_run()
    return seen


def test_writers_on_other_ranks_wait_for_a_stopped_leader_and_lose_nothing(start):
    instance = start(*CHAIN)
    with growing_less_than(50 * MIB, instance, 0, 1, 2):
        with stopped(instance.broker_pid(0)):
            floods = [Flood(instance.connect(rank), commit) for rank in (1, 2)]
            assert all(flood.until_held() < 30 for flood in floods)
        assert len({future.get() for flood in floods for future in flood.finish()}) > 1
    assert flux.kvs.get(instance.connect(), f"flood.{PIECES - 1}") == PIECE


@pytest.mark.parametrize("flags", [0, FLUX_RPC_NORESPONSE])
def test_a_flood_from_another_rank_waits_for_a_service_and_others_pass_it(start, flags):
    instance = start(*CHAIN)
    server = instance.connect(0)
    server.service_register("slow").get()

    def write(handle, number):
        handle.rpc("slow.work", {"number": number, "pad": PIECE}, flags=flags)

    with growing_less_than(30 * MIB, instance, 0, 1, 2):
        flood = Flood(instance.connect(2), write)
        flood.until_held()
        bystander = instance.connect(2)
        jobspec = flux.job.JobspecV1.from_command(["true"], num_tasks=3, num_nodes=3)
        assert flux.job.result(bystander, flux.job.submit(bystander, jobspec)).returncode == 0
        assert serve(server, PIECES) == list(range(PIECES))
        flood.finish()


def test_requests_that_stay_open_take_no_room_in_the_window(start):
    handle = start("-s2").connect(1)
    jobid = flux.job.submit(handle, flux.job.JobspecV1.from_command(["true"]), urgency=0)
    waits = [flux.job.result_async(handle, jobid) for _ in range(20_000)]
    flux.job.cancel(handle, jobid)
    assert {wait.wait_for(60).get_info().result for wait in waits} == {"CANCELED"}


def test_a_writer_goes_on_when_the_rank_that_it_waits_for_is_lost(start):
    instance = start("-s2")
    victim = instance.broker_pid(1)
    os.kill(victim, signal.SIGSTOP)
    flood = Flood(instance.connect(), lambda h, _: h.rpc("broker.ping", {"pad": PIECE}, 1), 100)
    flood.until_held()
    os.kill(victim, signal.SIGKILL)
    for future in flood.finish():
        with pytest.raises(OSError, match="No route to host"):
            future.get()


@pytest.mark.parametrize("rank", [0, 1])
def test_publishers_wait_for_a_stopped_broker_far_from_them(start, rank):
    instance = start(*CHAIN)
    listener = instance.connect(2)
    listener.event_subscribe("flood")
    with growing_less_than(50 * MIB, instance, 0, 1):
        with stopped(instance.broker_pid(2)):
            flood = Flood(instance.connect(rank), publish)
            flood.until_held()
            modest = instance.connect(rank)
            for _ in range(3):
                modest.rpc("event.publish", {"topic": "modest"}, 0).wait_for(60).get()
        numbers = [listener.event_recv().payload["number"] for _ in range(PIECES)]
    assert numbers == list(range(PIECES))


def test_a_flood_of_errors_for_the_log_waits_for_a_stopped_leader(start):
    instance = start("-s2", "-Slog-stderr-level=0", "-Slog-ring-size=10")
    with growing_less_than(30 * MIB, instance, 0, 1):
        with stopped(instance.broker_pid(0)):
            flood = Flood(handle := instance.connect(1), lambda h, _: h.log(3, "x" * 8000), 10_000)
            flood.until_held()
        flood.finish()
        run_true(handle)


def test_a_service_that_streams_waits_for_a_stopped_leader(start):
    instance = start("-s2")
    server, caller = instance.connect(1), instance.connect(0)
    server.service_register("tap").get()
    stream = caller.rpc("tap.open", None, 1, flux.constants.FLUX_RPC_STREAMING)
    request = server.recv(FLUX_MSGTYPE_REQUEST)
    with stopped(instance.broker_pid(0)):
        flood = Flood(server, lambda h, number: h.respond(request, [number, PIECE]))
        flood.until_held()
    numbers = [number for number, _ in itertools.islice(stream._stream(), PIECES)]
    assert numbers == list(range(PIECES))


def test_nobody_waits_for_ever_for_a_service_that_never_reads(start):
    instance = start("-s2")
    server = instance.connect(0)
    server.service_register("slow").get()
    futures = Flood(instance.connect(1), ask).finish()
    with pytest.raises(OSError, match="has read none of it") as caught:
        futures[-1].get()
    assert caught.value.errno == errno.ENOBUFS
    taken = sum(not future.is_ready() for future in futures)
    assert serve(server, taken) == list(range(taken))
    assert [future.get() for future in futures[:taken]] == [None] * taken


def test_a_service_reads_requests_no_faster_than_it_handles_them(start):
    instance = start()
    server, count = instance.connect(), 20_000
    server.service_register("slow").get()
    flood = Flood(instance.connect(), lambda h, n: h.rpc("slow.work", {"number": n}), count)
    most = 0

    def measure():
        nonlocal most
        most = max(most, len(server._mailbox.unanswered))

    flood.finish()
    assert serve(server, count, measure) == list(range(count))
    assert most < count / 2


def test_a_handle_that_takes_no_requests_refuses_them_past_its_limit(handle):
    handle.service_register("slow").get()
    futures = [ask(handle, number) for number in range(PIECES)]
    with pytest.raises(OSError, match="left unread") as caught:
        futures[-1].get()
    assert caught.value.errno == errno.ENOBUFS
    taken = sum(not future.is_ready() for future in futures)
    assert 0 < taken * len(PIECE) < MAX_BACKLOG
    assert serve(handle, taken) == list(range(taken))


def test_a_busy_handle_that_takes_no_events_gets_a_beginning_and_an_error(start):
    handle = start().connect()
    handle.event_subscribe("flood")
    with pytest.raises(OSError, match="64 MiB of events"):
        for number in range(PIECES):
            publish(handle, number)
            handle.get_rank()
    seen = []
    with pytest.raises(OSError) as caught:
        while True:
            seen.append(handle.event_recv().payload["number"])
    assert caught.value.errno == errno.ENOBUFS
    assert len(seen) > PIECES // 2 and seen == list(range(len(seen)))


def test_an_asyncio_subscription_that_is_not_read_ends_alone(start):
    async def main(uri):
        async with flux.aio.connect(uri) as handle:
            unread, read = await handle.subscribe("flood"), await handle.subscribe("flood")
            for number in range(PIECES):
                await handle.publish("flood", {"number": number, "pad": PIECE})
                assert (await anext(read)).payload["number"] == number
            seen = []
            with pytest.raises(OSError, match="left unread") as caught:
                async for event in unread:
                    seen.append(event.payload["number"])
            assert caught.value.errno == errno.ENOBUFS
            assert len(seen) > PIECES // 2 and seen == list(range(len(seen)))

    asyncio.run(main(start().uri()))


@pytest.mark.parametrize("fate", [signal.SIGCONT, signal.SIGKILL])
def test_asyncio_tasks_wait_their_turn_at_a_stopped_broker(start, fate):
    instance = start("-s2")
    broker = instance.broker_pid(1)

    async def main():
        async with flux.aio.connect(instance.uri(1)) as handle:
            os.kill(broker, signal.SIGSTOP)
            event = {"topic": "flood", "payload": PIECE}
            tasks = [asyncio.create_task(handle.rpc("event.publish", event, 0)) for _ in range(500)]
            await asyncio.sleep(0)
            held = sum(map(len, handle._connection.unsent))
            os.kill(broker, fate)
            tasks.pop(100).cancel()
            return held, await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 60)

    held, results = asyncio.run(main())
    assert held < MIB
    if fate == signal.SIGKILL:
        assert all(isinstance(result, ConnectionResetError) for result in results)
    else:
        numbers = [result["seq"] for result in results]
        assert numbers == sorted(set(numbers))


@pytest.mark.parametrize("paused", [0, 1])
def test_an_output_file_is_whole_after_a_broker_on_its_way_was_stopped(start, tmp_path, paused):
    instance = start(*CHAIN)
    handle, lines = instance.connect(), 500_000
    os.mkfifo(gate := tmp_path / "gate")
    jobspec = flux.job.JobspecV1.from_command(
        ["sh", "-c", f"read _ <{gate}; touch {tmp_path}/$FLUX_TASK_RANK; seq {lines}"],
        num_tasks=3,
        num_nodes=3,
        output=tmp_path / "out",
    )
    with open(gate, "r+b", buffering=0) as opener:
        jobid = flux.job.submit(handle, jobspec)
        flux.job.event_wait(handle, jobid, "start")
        with stopped(instance.broker_pid(paused)):
            opener.write(b"\n" * 3)
            until(lambda: (tmp_path / "2").exists())
        assert flux.job.result(handle, jobid).returncode == 0
    counts = collections.Counter((tmp_path / "out").read_text().split())
    assert len(counts) == lines and set(counts.values()) == {3}
