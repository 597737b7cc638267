"""Requests, streams and events between real brokers: rank 0 above 1 and 2, and 1 above 3."""

import asyncio
import errno
from contextlib import closing

import pytest
import zmq

import flux.kvs
from flux.constants import FLUX_NODEID_UPSTREAM, FLUX_RPC_STREAMING
from flux_broker.overlay.zmq_transport import ZmqTransport

RANKS = range(4)


@pytest.fixture
def handles(instance):
    connected = [instance.connect(rank) for rank in RANKS]
    yield connected
    for handle in connected:
        handle.close()


def error_of(future):
    with pytest.raises(OSError) as raised:
        future.get()
    return raised.value


def open_requests(handle, module):
    return handle.rpc(f"{module}.stats-get", None, 0).get()["pending_requests"]


def test_every_rank_reaches_every_rank(handles):
    for handle in handles:
        answers = [handle.rpc("attr.get", {"name": "rank"}, rank) for rank in RANKS]
        assert [answer.get()["value"] for answer in answers] == ["0", "1", "2", "3"]


def test_a_request_goes_upstream_until_a_service_matches(handles):
    leaf = handles[3]
    assert leaf.rpc("broker.ping").get()["rank"] == 3
    assert leaf.rpc("broker.ping", None, FLUX_NODEID_UPSTREAM).get()["rank"] == 1
    assert leaf.rpc("kvs.ping").get()["rank"] == 0


@pytest.mark.parametrize(
    ("source", "topic", "rank", "number"),
    [
        (3, "broker.ping", 4, errno.EHOSTUNREACH),
        (0, "broker.ping", 1 << 20, errno.EHOSTUNREACH),
        (3, "kvs.ping", 2, errno.ENOSYS),
        (3, "nobody.ping", FLUX_NODEID_UPSTREAM, errno.ENOSYS),
        (0, "broker.ping", FLUX_NODEID_UPSTREAM, errno.ENOSYS),
    ],
)
def test_a_request_that_leads_nowhere_gets_an_error(handles, source, topic, rank, number):
    assert error_of(handles[source].rpc(topic, None, rank)).errno == number


def test_a_flood_past_the_high_water_mark_of_zeromq_is_all_answered(handles):
    answers = [handles[3].rpc("broker.ping", {"n": n}, 2) for n in range(5000)]
    assert [answer.get()["n"] for answer in answers] == list(range(5000))


def test_large_messages_cross_the_tree_whole(handles):
    data = bytes(range(256)) * (1 << 14)
    answers = [handles[3].rpc("broker.ping", {"data": data}, 2) for _ in range(4)]
    assert all(answer.get()["data"] == data for answer in answers)


def follow_log(handle, rank):
    lines = handle.rpc("log.dmesg", {"follow": True, "new": True}, rank, FLUX_RPC_STREAMING)
    lines.get()
    lines.reset()
    return lines


def test_a_stream_across_the_tree_outruns_its_window_in_order(handles):
    lines, texts = follow_log(handles[3], 2), [f"line {n}" for n in range(100)]
    for text in texts:
        handles[0].rpc("log.append", {"source": "test", "level": 6, "text": text}, 2).get()
        assert [entry[-1] for entry in lines.get()["entries"]] == [text]
        lines.reset()


def test_a_cancel_reaches_the_server_and_ends_the_stream(handles):
    leaf = handles[3]
    before = open_requests(leaf, "broker")
    lines = follow_log(leaf, 0)
    assert open_requests(leaf, "broker") == before + 1
    lines.cancel()
    assert error_of(lines).errno == errno.ENODATA
    assert open_requests(leaf, "broker") == before


def test_a_client_that_leaves_has_its_streams_cancelled(instance, handles):
    before = open_requests(handles[3], "broker")
    with instance.connect(3) as leaving:
        follow_log(leaving, 0)
        assert open_requests(handles[3], "broker") == before + 1
    while open_requests(handles[3], "broker") != before:
        pass


def test_events_from_all_ranks_arrive_in_one_order_everywhere(handles):
    for handle in handles:
        handle.event_subscribe("ordered.")
    for n in range(300):
        for rank, handle in enumerate(handles):
            handle.event_send("ordered.event", {"rank": rank, "n": n})
    seen = [[handle.event_recv().payload for _ in range(1200)] for handle in handles]
    assert all(events == seen[0] for events in seen)
    for rank in RANKS:
        assert [event["n"] for event in seen[0] if event["rank"] == rank] == list(range(300))


def test_the_heartbeat_reaches_a_leaf(handles):
    handles[3].event_subscribe("heartbeat.")
    assert handles[3].event_recv().topic == "heartbeat.pulse"


def test_a_caller_that_asks_for_too_much_at_once_gets_errors_and_costs_no_broker(handles):
    flux.kvs.put(handles[0], "large", "x" * (1 << 20))
    flux.kvs.commit(handles[0])
    request = ("kvs.read", {"key": "large"}, 0, FLUX_RPC_STREAMING)
    for read in [handles[3].rpc(*request) for _ in range(200)]:
        with pytest.raises(OSError) as end:
            while read.get():
                read.reset()
        assert end.value.errno in (errno.ENODATA, errno.ENOBUFS)
    assert handles[2].rpc("broker.ping", None, 3).get()["rank"] == 3


def test_a_broker_exits_though_zeromq_never_ends_its_context(tmp_path):
    with closing(asyncio.new_event_loop()) as loop:
        transport = ZmqTransport(loop, {}, print)
        transport.bind(f"ipc://{tmp_path}/tbon")
        with zmq.Socket(transport._context, zmq.PAIR):  # Its context waits for it, unawares.
            transport.close()
            assert not transport._context.closed and not (tmp_path / "tbon").exists()
