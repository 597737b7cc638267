"""Nothing that a client sends, or fails to read, hurts its broker."""

import errno
import os
import resource
import socket
import struct

import cbor2
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flux
import flux.job
from flux_common.protocol import wire
from flux_common.protocol.wire import CONTROL, EVENT, REQUEST, RESPONSE, FrameReader, Message

PING = Message(REQUEST, "broker.ping", {"a": [1, "two", b"3"]}, 1).encode()


def socket_path(instance):
    return instance.uri().removeprefix("local://")


def raw_connection(instance):
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(60)
    connection.connect(socket_path(instance))
    return connection


def converse(instance, data):
    """Send bytes, and return the messages that come before the broker hangs up."""
    received = b""
    with raw_connection(instance) as connection:
        try:
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            while piece := connection.recv(1 << 16):
                received += piece
        except ConnectionError:
            pass
    return [Message.decode(body) for body in FrameReader().feed(received)]


def assert_healthy(instance):
    with instance.connect() as handle:
        jobid = flux.job.submit(handle, flux.job.JobspecV1.from_command(["true"]))
        assert flux.job.result(handle, jobid).result == "COMPLETED"


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (PING[:3], "middle of a message"),
        (PING[:-1], "middle of a message"),
        (b"GET / HTTP/1.1\r\n\r\n", "not a Flux message"),
        (struct.pack("!BI", 0xF1, 0xFFFFFFFF), "over the limit"),
        (wire.frame_body(b""), "damaged"),
        (wire.frame_body(b"\x81" * 100_000), "damaged"),
        (wire.frame_body(b"\x9b" + b"\x7f" * 8), "damaged"),
        (wire.frame({"not": "a list"}), "not a Flux message"),
        (wire.frame([99, "topic", 1, 0, 0, 0, None]), "not a Flux message"),
    ],
    ids=range(9),
)
def test_a_bad_message_is_named_and_ends_only_its_connection(instance, handle, data, complaint):
    (bye,) = converse(instance, data)
    assert (bye.kind, bye.topic) == (CONTROL, "bye") and complaint in bye.payload
    assert handle.get_rank() == 0


def test_a_message_may_come_a_byte_at_a_time(instance, handle):
    with raw_connection(instance) as connection:
        for byte in PING:
            connection.send(bytes([byte]))
            handle.get_rank()
        (body,) = FrameReader().feed(connection.recv(1 << 16))
    assert Message.decode(body).payload["a"] == [1, "two", b"3"]


@given(st.dictionaries(st.integers(0, len(PING) - 1), st.integers(0, 255), min_size=1, max_size=4))
@settings(max_examples=300)
def test_damaged_messages(instance, damage):
    converse(instance, bytes(damage.get(at, byte) for at, byte in enumerate(PING)))
    with instance.connect() as handle:
        assert handle.get_rank() == 0


numbers = st.integers(-2, 4) | st.integers(-(1 << 70), 1 << 70)
values = st.recursive(
    st.none() | numbers | st.floats() | st.text(max_size=4) | st.binary(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["topic", "service", "name", "payload"]), inner)
        | st.builds(cbor2.CBORTag, st.integers(0, 300), inner)
    ),
    max_leaves=5,
)
topics = st.sampled_from(
    [
        *("", "cancel", "credit", "bye", "broker.ping", "attr.get", "event.publish"),
        *("event.subscribe", "event.unsubscribe", "service.add", "service.remove"),
    ]
)
kinds = st.sampled_from([REQUEST, REQUEST, RESPONSE, EVENT, CONTROL])


@given(st.lists(st.tuples(kinds, topics, numbers, numbers, numbers, numbers, values), max_size=6))
@settings(max_examples=100)
def test_well_framed_nonsense(instance, messages):
    converse(instance, b"".join(map(wire.frame, messages)))
    with instance.connect() as handle:
        assert handle.rpc("broker.ping", {}, 3).get()["rank"] == 3


def test_the_socket_is_in_a_private_directory(instance):
    assert os.stat(os.path.dirname(socket_path(instance))).st_mode & 0o777 == 0o700


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_another_user_is_turned_away_even_if_the_modes_let_them_in(start):
    instance = start()
    path = socket_path(instance)
    directory = os.open(os.path.dirname(path), os.O_PATH)
    os.chmod(os.path.dirname(path), 0o755)
    os.chmod(path, 0o777)
    flux.Flux  # noqa: B018 (imported while we can still read the package)
    os.seteuid(65534)
    try:
        stranger = flux.Flux(f"local:///proc/self/fd/{directory}/{os.path.basename(path)}")
    finally:
        os.seteuid(0)
        os.close(directory)
    with pytest.raises(PermissionError, match="belongs to another user"):
        stranger.attr_set("mine", "yes")
    with pytest.raises(FileNotFoundError):
        instance.connect().attr_get("mine")


def test_a_client_that_stops_reading_is_failed_and_sees_no_gap(start):
    instance = start()
    broker = psutil.Process(instance.broker_pid(0))
    sleeper, sender = instance.connect(), instance.connect()
    sleeper.event_subscribe("big")
    before, most = broker.memory_info().rss, 0
    for number in range(4000):
        event = {"topic": "big", "payload": {"number": number, "pad": "x" * (64 << 10)}}
        sender.rpc("event.publish", event).get()
        if number % 100 == 0:
            most = max(most, broker.memory_info().rss - before)
    assert most < 1.5 * wire.MAX_BACKLOG
    seen = []
    with pytest.raises(OSError, match="behind its broker") as caught:
        while True:
            seen.append(sleeper.event_recv().payload["number"])
    assert caught.value.errno == errno.ENOBUFS
    assert seen and seen == list(range(len(seen)))
    assert_healthy(instance)


def test_a_slow_reader_of_a_stream_costs_little_and_misses_nothing(instance, handle):
    size = 40 << 20
    jobspec = flux.job.JobspecV1.from_command(["sh", "-c", f"yes {'x' * 4095} | head -c {size}"])
    jobspec.setattr_shell_option("output.limit", "1G")
    jobid = flux.job.submit(handle, jobspec)
    watch = flux.job.output_watch_async(handle, jobid)
    flux.job.result(handle, jobid)
    held = sum(len(str(event)) for log in watch._logs for event in log._results)
    assert held < size / 4
    assert sum(len(text) for _, text in watch._stream()) == size


def test_connections_past_the_soft_limit_work_and_past_the_hard_fail_clearly(start):
    instance = start()
    first = instance.connect()
    resource.prlimit(instance.broker_pid(0), resource.RLIMIT_NOFILE, (100, 200))
    handles = []
    with pytest.raises(OSError, match="too many connections"):
        while True:
            handles.append(instance.connect())
            handles[-1].get_rank()
    assert 100 < len(handles) < 200
    jobid = flux.job.submit(first, flux.job.JobspecV1.from_command(["true"]))
    assert flux.job.result(first, jobid).result == "COMPLETED"
    handles.clear()
    first.get_rank()
    assert_healthy(instance)


def test_with_no_descriptor_at_all_a_connection_waits_until_there_is_one(start):
    instance = start()
    first = instance.connect()
    broker = int(first.attr_get("broker.pid"))
    crowd = [instance.connect() for _ in range(60)]
    assert {handle.get_rank() for handle in crowd} == {0}
    resource.prlimit(broker, resource.RLIMIT_NOFILE, (60, 60))
    waiting = instance.connect().rpc("broker.ping")
    with pytest.raises(TimeoutError):
        waiting.wait_for(0.3)
    assert first.get_rank() == 0
    crowd.clear()
    assert waiting.wait_for(60).get()["rank"] == 0
