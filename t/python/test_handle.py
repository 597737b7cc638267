"""The handle, its futures, its reactor, and services."""

import errno
import gc
import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from flux import constants
from flux.constants import FLUX_MSGTYPE_EVENT, FLUX_MSGTYPE_REQUEST, FLUX_RPC_STREAMING
from flux.future import WaitAllFuture


def descriptors():
    return len(os.listdir("/proc/self/fd"))


@pytest.fixture
def silent(instance):
    """A service that answers only when the test does."""
    with instance.connect() as server:
        server.service_register("silent").get()
        yield server
        server.service_unregister("silent").get()


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, flux, flux.job; flux.Flux, flux.job.submit; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"zmq", "asyncio", "yaml", "psutil", "typer"} & set(loaded)


def test_a_payload_is_an_object_or_its_json_text(handle):
    for payload in ({"a": [1, 2]}, {"a": (1, 2)}, '{"a": [1, 2]}', b'{"a": [1, 2]}'):
        assert json.loads(handle.rpc("broker.ping", payload).get_str())["a"] == [1, 2]
    with pytest.raises(OSError, match="cannot put that in a message"):
        handle.rpc("broker.ping", {"a": object()})
    with pytest.raises(OSError, match="over the limit"):
        handle.rpc("broker.ping", {"a": "x" * (33 << 20)})
    assert handle.rpc("broker.ping", {}, 3).get()["rank"] == 3


def test_a_dropped_handle_closes_at_once(instance):
    gc.collect()
    gc.disable()
    try:
        before = descriptors()
        for _ in range(20):
            assert instance.connect().rpc("broker.ping").get()["rank"] == 0
        assert descriptors() == before
    finally:
        gc.enable()


def test_closing_fails_what_is_pending(instance, silent):
    with instance.connect() as handle:
        future = handle.rpc("silent.x")
    with pytest.raises(OSError, match="closed"):
        future.get()
    with pytest.raises(OSError, match="closed"):
        handle.rpc("broker.ping")


def test_a_wait_that_timed_out_can_be_repeated(handle, silent):
    future = handle.rpc("silent.x")
    with pytest.raises(TimeoutError):
        future.wait_for(0.01)
    assert not future.is_ready()
    silent.respond(silent.recv(), {"late": True})
    while not future.is_ready():
        pass
    assert future.get() == future.get() == {"late": True}
    future.reset()
    with pytest.raises(OSError, match="no more results"):
        future.get()


def test_then_times_out_and_a_reset_waits_again(handle, silent):
    outcomes = []

    def on_result(future):
        try:
            outcomes.append(future.get())
        except TimeoutError:
            if not outcomes:
                outcomes.append("timeout")
                silent.respond(silent.recv(), {"n": 1})
        future.reset()

    handle.rpc("silent.x").then(on_result, timeout=0.01)
    assert handle.reactor_run() == 0
    assert outcomes == ["timeout", {"n": 1}]


def test_a_callback_that_raises_loses_no_other(handle):
    called = []

    def callback(future, number):
        called.append(number)
        if number == 1:
            raise KeyError(number)

    for number in range(4):
        handle.rpc("broker.ping").then(callback, number)
    with pytest.raises(KeyError):
        handle.reactor_run()
    handle.reactor_run()
    assert called == [0, 1, 2, 3]


def test_a_callback_may_block_on_another_request(handle):
    ranks = []
    for _ in range(3):
        handle.rpc("broker.ping").then(lambda _: ranks.append(handle.get_rank()))
    handle.reactor_run()
    assert ranks == [0, 0, 0]


def test_waiting_for_all(handle):
    futures = [handle.rpc("broker.ping", {}, rank) for rank in range(4)] + [handle.rpc("no.pe")]
    WaitAllFuture(futures).get()
    assert all(future.is_ready() for future in futures)
    assert futures[-1].error_string() == "No service matching no.pe is registered"


def test_a_burst_larger_than_any_buffer_is_answered(handle):
    futures = [handle.rpc("broker.ping", {"n": n, "pad": "x" * 100_000}) for n in range(800)]
    assert [future.get()["n"] for future in futures] == list(range(800))


def test_timers(handle):
    fired = []

    def tick(h, watcher, _, name):
        fired.append(name)
        if fired.count("repeating") == 3:
            watcher.stop()

    handle.timer_watcher_create(0, tick, args="once").start()
    handle.timer_watcher_create(0, tick, args="stopped").start().stop()
    handle.timer_watcher_create(600, tick, args="unreferenced").start().unref()
    handle.timer_watcher_create(0.001, tick, repeat=0.001, args="repeating").start()
    assert handle.reactor_run() == 0
    assert fired == ["once", "repeating", "repeating", "repeating"]
    handle.timer_watcher_create(0, lambda *_: handle.reactor_stop_error()).start()
    assert handle.reactor_run() == -1


def test_descriptor_and_signal_watchers(handle):
    reader, writer = os.pipe()
    seen = []

    def readable(h, watcher, descriptor, events, _):
        seen.append((os.read(descriptor, 9), events))
        watcher.stop()
        signal.raise_signal(signal.SIGUSR1)

    def signalled(h, watcher, number, _):
        seen.append(number)
        h.reactor_stop()

    handle.fd_watcher_create(reader, readable, constants.FLUX_POLLIN).start()
    os.write(writer, b"x")
    with handle.signal_watcher_create(signal.SIGUSR1, signalled):
        handle.reactor_run()
    assert seen == [(b"x", constants.FLUX_POLLIN), signal.SIGUSR1]
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
    os.close(reader)
    os.close(writer)


def test_the_phases_of_a_round(handle):
    seen = []
    for kind in ("idle", "check", "prepare"):
        create = getattr(handle, f"{kind}_watcher_create")
        create(lambda h, w, _, name: seen.append(name), args=kind).start()
    handle.reactor_run(flags=constants.FLUX_REACTOR_ONCE)
    assert seen == ["prepare", "check", "idle"]


def test_events_reach_watchers_and_recv_in_order(instance, handle):
    with instance.connect(3) as far:
        far.event_subscribe("t.")
        for topic in ("t.a", "u.a", "t.b", "t.c", "t.end"):
            handle.event_send(topic, {"topic": topic})
        assert far.event_recv("t.b").payload == {"topic": "t.b"}
        seen = []
        far.msg_watcher_create(lambda h, w, m, _: seen.append(m.topic), FLUX_MSGTYPE_EVENT).start()
        far.msg_watcher_create(lambda *_: far.reactor_stop(), FLUX_MSGTYPE_EVENT, "*.end").start()
        far.reactor_run()
        assert seen == ["t.a", "t.c", "t.end"]


def test_a_service_answers_every_request(instance, handle):
    def double(h, watcher, message, _):
        h.respond(message, {"n": message.payload["n"] * 2})

    handle.service_register("sums").get()
    handle.msg_watcher_create(double, FLUX_MSGTYPE_REQUEST, "sums.double").start()
    with instance.connect(3) as client:
        with pytest.raises(FileExistsError):
            instance.connect().service_register("sums").get()
        unknown, good = client.rpc("sums.halve"), client.rpc("sums.double", {"n": 4})
        bad = client.rpc("sums.double", {})
        with pytest.raises(KeyError):
            handle.reactor_run()
        assert good.get() == {"n": 8}
        with pytest.raises(OSError, match="Unknown service method"):
            unknown.get()
        with pytest.raises(OSError, match="KeyError"):
            bad.get()
        abandoned = client.rpc("sums.double", {"n": 1})
        handle.close()
        with pytest.raises(OSError) as caught:
            abandoned.get()
        assert caught.value.errno == errno.ENOSYS


def test_a_service_learns_that_a_stream_was_canceled(handle, silent):
    stream = handle.rpc("silent.x", flags=FLUX_RPC_STREAMING)
    request = silent.recv()
    silent.respond(request, {"n": 1})
    stream.cancel()
    handle.get_rank()
    silent.get_rank()
    assert request.streaming and request.canceled
    assert list(stream._stream()) == [{"n": 1}]


def test_a_default_socket_timeout_does_not_end_the_connection(instance, silent):
    socket.setdefaulttimeout(0.01)
    try:
        handle = instance.connect()
    finally:
        socket.setdefaulttimeout(None)
    assert not handle.rpc("silent.x").is_ready()
    assert handle.get_rank() == 0


def test_a_future_may_be_a_child_of_several_that_wait_for_all(instance, handle):
    child, called = handle.rpc("broker.ping"), []
    parents = [WaitAllFuture([child]), WaitAllFuture([child, child])]
    for parent in parents:
        parent.then(called.append)
    assert all(parent.wait_for(60) for parent in parents)
    handle.reactor_run()
    assert called == parents
    with pytest.raises(ValueError, match="one handle"):
        parents[0].push(instance.connect().rpc("broker.ping"))
