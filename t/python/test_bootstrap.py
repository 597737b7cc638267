"""The parts of a start that need no launcher: trees, host tables, keys, and who is let in."""

import os
import socket

import pytest
import zmq
from hypothesis import given
from hypothesis import strategies as st
from zmq.utils.monitor import recv_monitor_message

import flux
from flux.core import _dialing
from flux_broker.boot import certificate
from flux_broker.boot.host_table import HostTable
from flux_broker.overlay.topology import Topology

SHAPES = st.one_of(
    st.sampled_from(["binomial", "custom", "mincrit"]),
    st.builds("{}:{}".format, st.sampled_from(["kary", "mincrit"]), st.integers(0, 40)),
)


@given(SHAPES, st.integers(1, 3000))
def test_every_shape_is_one_tree_over_all_ranks(shape, size):
    topology = Topology.parse(shape, size)
    assert sorted(topology.descendants(0)) == list(range(1, size))
    if shape.startswith("mincrit"):
        assert len(topology.levels_below(0)) <= 2
    if shape == "mincrit":
        assert all(len(topology.children(rank)) <= 1024 for rank in range(size))


def test_shapes():
    assert Topology.parse("kary:2", 6).parents == [0, 0, 0, 1, 1, 2]
    assert Topology.parse("kary:0", 4).parents == [0, 0, 0, 0]
    assert Topology.parse("binomial", 8).parents == [0, 0, 0, 2, 0, 4, 4, 6]
    assert Topology.parse("mincrit:2", 7).parents == [0, 0, 0, 1, 2, 1, 2]


def table(*hosts, **keys):
    defaults = {"curve_cert": "c", "default_bind": "tcp://*:1", "default_connect": "tcp://%h:1"}
    return {**defaults, "hosts": list(hosts), **keys}


def test_later_entries_add_to_earlier_ones_and_to_no_other_host():
    hosts = HostTable(
        table(
            {"host": "n[0-3]"},
            {"host": "n[2-3]", "parent": "n1"},
            {"host": "n1", "connect": "tcp://fast-%h:%p"},
            default_port=7,
        )
    )
    assert hosts.topology("custom").parents == [0, 0, 1, 1]
    assert [hosts.endpoint(rank, "connect") for rank in (0, 1)] == ["tcp://n0:1", "tcp://fast-n1:7"]


PAIR = {"host": "a,b"}


@pytest.mark.parametrize(
    ("bad", "sentence"),
    [
        ("text", "bootstrap must be a table"),
        (table(PAIR, default_prot=1), "has no key default_prot"),
        (table(PAIR, default_port="8050"), "default_port must be an integer"),
        (table("a"), "must be a table"),
        (table({"bind": "tcp://*:1"}), "needs a host"),
        (table({"host": "a[1"}), "not a hostlist"),
        (table(PAIR, curve_cert=""), "curve_cert is needed"),
        (table(PAIR, {"host": "b", "parent": "z"}), "z is not in bootstrap.hosts"),
        (table(PAIR, {"host": "a", "parent": "b"}), "a is rank 0"),
        (table(PAIR, {"host": "b,c", "parent": "b"}), "parents of b,c form a loop"),
        (table(PAIR, default_bind=""), "needs bind or default_bind"),
        (table(PAIR, default_connect="%h:1"), "is not an endpoint"),
        (table(PAIR, default_bind="tcp://*:%p"), "needs a default_port"),
    ],
)
def test_a_bad_host_table_is_explained(bad, sentence):
    with pytest.raises((OSError, ValueError), match=sentence):
        HostTable(bad).check("custom")


def test_a_certificate_survives_an_editor_but_not_damage(tmp_path):
    path, keys = tmp_path / "cert", certificate.Keys.generate()
    certificate.save(str(path), keys, {"name": "Zoë's"})
    text = path.read_bytes()
    path.write_bytes(b"\xef\xbb\xbf" + text.replace(b"\n", b" \r\n").rstrip())
    assert certificate.load(str(path)) == keys
    other = certificate.Keys.generate().public
    for damaged in (b"", text[:-20], text.replace(keys.public.encode(), other.encode())):
        path.write_bytes(damaged)
        with pytest.raises(OSError, match="flux keygen"):
            certificate.load(str(path))


def handshake(endpoint, server_key=None, keys=None):
    """How ZeroMQ says that a connection to a broker of ours went."""
    outcomes = (
        zmq.EVENT_HANDSHAKE_SUCCEEDED
        | zmq.EVENT_HANDSHAKE_FAILED_AUTH
        | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
        | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    )
    context = zmq.Context()
    try:
        dealer = context.socket(zmq.DEALER)
        if keys:
            dealer.curve_serverkey = server_key.encode()
            dealer.curve_publickey = keys.public.encode()
            dealer.curve_secretkey = keys.secret.encode()
        monitor = dealer.get_monitor_socket(outcomes)
        dealer.connect(endpoint)
        return recv_monitor_message(monitor)["event"]
    finally:
        context.destroy(0)


def test_knowing_the_brokers_public_key_is_not_enough(start, tmp_path):
    keys = certificate.Keys.generate()
    certificate.save(str(tmp_path / "cert"), keys, {})
    with socket.create_server(("127.0.0.1", 0)) as free:
        endpoint = f"tcp://127.0.0.1:{free.getsockname()[1]}"
    (tmp_path / "two.toml").write_text(
        f'[bootstrap]\ncurve_cert = "cert"\n'
        f'hosts = [{{host = "a", bind = "{endpoint}", connect = "{endpoint}"}}, {{host = "b"}}]'
    )
    instance = start("-s2", "-c", "two.toml")
    stranger = certificate.Keys.generate()
    assert handshake(endpoint, keys.public, keys) == zmq.EVENT_HANDSHAKE_SUCCEEDED
    assert handshake(endpoint, keys.public, stranger) == zmq.EVENT_HANDSHAKE_FAILED_AUTH
    assert handshake(endpoint) != zmq.EVENT_HANDSHAKE_SUCCEEDED
    assert "refused a connection from 127.0.0.1" in instance.flux("dmesg")
    instance.flux("run", "-N2", "true")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_is_refused_even_where_file_modes_would_allow(start):
    instance = start("-s2")
    rundir = instance.flux("getattr", "rundir")
    for path in (rundir, f"{rundir}/local-0", f"{rundir}/tbon-0"):
        os.chmod(path, 0o777)
    flux.Flux(instance.uri()).close()  # Imports what the other user may be unable to read.
    assert handshake(f"ipc://{rundir}/tbon-0") == zmq.EVENT_HANDSHAKE_SUCCEEDED
    os.seteuid(65534)
    try:
        assert handshake(f"ipc://{rundir}/tbon-0") != zmq.EVENT_HANDSHAKE_SUCCEEDED
        with pytest.raises(PermissionError, match="another user"):
            flux.Flux(instance.uri()).attr_get("size")
    finally:
        os.seteuid(0)


@given(st.text(min_size=1))
def test_a_path_in_a_uri_is_taken_as_it_stands(path):
    assert _dialing.split(f"ssh://me@far:22/{path}") == ("me@far:22", f"/{path}")
    assert _dialing.split(f"local:///{path}") == ("", f"/{path}")
