"""flux.resource, and the formats and settings behind it."""

import json

import pytest

import flux.resource
from flux.resource import ResourceSet
from flux_common.formats import allocation
from flux_common.formats.config.queues import parse_queues
from flux_common.formats.config.resources import parse_resource_config
from flux_common.formats.jobspec.constraints import parse_constraint
from flux_common.protocol.membership import BrokerInfo
from flux_modules.resource.inventory import discrepancy


def resources(ranks, hosts, properties=None, **children):
    execution = {"R_lite": [{"rank": ranks, "children": children}], "nodelist": [hosts]}
    return ResourceSet({"version": 1, "execution": execution | {"properties": properties or {}}})


def test_sets_combine_core_by_core():
    whole = resources("0-2", "n[0-2]", {"ssd": "1-2"}, core="0-3", gpu="0")
    part = resources("2-3", "n[2-3]", core="2-5")
    assert str(whole - part) == "rank[0-1]/core[0-3],gpu0 rank2/core[0-1],gpu0"
    assert str(whole & part) == "rank2/core[2-3]"
    union = whole | part
    assert (union.nnodes, union.ncores, union.ngpus, str(union.nodelist)) == (4, 18, 3, "n[0-3]")
    assert json.loads(ResourceSet(union.encode()).get_properties()) == {"ssd": "1-2"}


@pytest.mark.parametrize(
    ("constraint", "ranks"),
    [
        ({}, "0-3"),
        ({"or": []}, "0-3"),
        ({"not": []}, ""),
        ({"properties": ["a", "^b"]}, "0"),
        ({"not": [{"properties": ["a", "b"]}]}, "0,2-3"),
        ({"or": [{"hostlist": ["n[3,9]"]}, {"ranks": ["0", "7"]}]}, "0,3"),
        ({"and": [{"properties": ["b"]}, {"not": [{"hostlist": ["n1"]}]}]}, "2"),
    ],
)
def test_constraints_follow_rfc_31(constraint, ranks):
    nodes = resources("0-3", "n[0-3]", {"a": "0-1", "b": "1-2"}, core="0")
    assert str(nodes.copy_constraint(constraint).ranks) == ranks


@pytest.mark.parametrize(
    "r",
    [
        "[]",
        '{"version": 2, "execution": {}}',
        '{"version": 1, "execution": {"R_lite": 3}}',
        '{"version": 1, "execution": {"R_lite": [], "nodelist": ["a"]}}',
        '{"version": 1, "execution": {"R_lite": [{"rank": "0-4000000000", "children": {}}]}}',
    ],
)
def test_what_is_not_an_r_is_refused(r):
    with pytest.raises(ValueError, match="invalid R"):
        ResourceSet(r)


@pytest.mark.parametrize("share", [(0, "n", 1, 0), (17, 'a"07', 0b1101, 0b10, 3, ("é", "x"))])
def test_one_node_is_described_as_many_are(share):
    shares = (allocation.Share(*share),)
    assert allocation.describe(shares) == allocation._describe(shares)


def nested(depth):
    return {"not": [nested(depth - 1)]} if depth else {}


@pytest.mark.parametrize(
    ("parse", "table", "message"),
    [
        (parse_constraint, {"xor": []}, "unknown constraint operator: xor"),
        (parse_constraint, {"properties": "a"}, "takes a list"),
        (parse_constraint, {"hostlist": ["n[1"]}, "not a hostlist"),
        (parse_constraint, nested(100), "at most 32 deep"),
        (parse_queues, {"queues": {"a": {"require": []}}}, "queues.a.require is not supported"),
        (parse_queues, {"queues": {"a": {"requires": ["x|y"]}}}, "not a property"),
        (parse_queues, {"policy": {"limits": {"duration": "1y"}}}, "not a duration"),
        (parse_queues, {"policy": {"jobspec": {"defaults": {"system": {"queue": "a"}}}}}, "not in"),
        (parse_resource_config, {"resource": {"config": [{"hosts": "a"}]}}, "no cores to a"),
        (parse_resource_config, {"resource": {"config": [{"cores": "0"}]}}, "hosts is missing"),
        (parse_resource_config, {"resource": {"config": [{"hosts": "a", "memory": "8"}]}}, "unit"),
    ],
)
def test_bad_input_is_named(parse, table, message):
    with pytest.raises(OSError, match=message):
        parse(table)


def test_a_queue_overrides_the_general_policy():
    general = {"limits": {"duration": "1h", "job-size": {"max": {"nnodes": 2, "ngpus": 1}}}}
    own = {"limits": {"duration": "0", "job-size": {"max": {"ngpus": -1}}}}
    queues = parse_queues({"policy": general, "queues": {"a": {"policy": own}, "b": {}}}).by_name
    assert (queues["a"].max_duration, queues["b"].max_duration) == (0, 3600)
    assert queues["a"].max_size == (2, float("inf"), float("inf"))


def test_listing_and_status_follow_jobs_and_drains(instance, handle):
    cores = flux.resource.resource_list(handle).get().up.ncores // 4
    job = instance.flux("submit", "--requires=rank:1", "--wait-event=alloc", "sleep", "300")
    handle.rpc("resource.drain", {"targets": "1-2", "reason": "repair"}).get()
    listing = flux.resource.resource_list(handle).get()
    counts = {state: listing[state].ncores for state in ("all", "free", "down", "allocated")}
    assert counts == {"all": 4 * cores, "free": 2 * cores, "down": 2 * cores, "allocated": 1}
    status = flux.resource.resource_status(handle).get()
    assert [str(status[state]) for state in ("avail", "draining", "drained")] == ["0,3", "1", "2"]
    assert status.get_drain_info(2).reason == "repair"
    instance.flux("cancel", job)


@pytest.mark.parametrize(
    ("verify", "found", "reason"),
    [
        (None, {"cores": 5, "gpus": 0}, ""),
        (None, {"cores": 2}, "missing resources: core[2-3]"),
        (None, {"host": "other"}, "got hostname 'other', expected 'n0'"),
        (False, {"host": "other", "cores": 1}, ""),
        (True, {}, ""),
        (True, {"cores": 5, "gpus": 3}, "extra resources: core4,gpu2"),
        ({"default": "allow-missing"}, {"cores": 1, "gpus": 0}, ""),
        ({"default": "allow-missing"}, {"gpus": 3}, "extra resources: gpu2"),
        ({"default": "ignore", "gpu": "allow-extra"}, {"host": "x", "cores": 1, "gpus": 9}, ""),
        ({"default": "ignore", "gpu": "allow-extra"}, {"gpus": 1}, "missing resources: gpu1"),
        ({"hostname": "ignore"}, {"host": "other", "gpus": 0}, "missing resources: gpu[0-1]"),
    ],
)
def test_verification_modes(verify, found, reason):
    modes = parse_resource_config({"resource": {"verify": verify}}).verify
    report = BrokerInfo(host="n0", cores=4, gpus=2, memory=0)._replace(**found)
    text = discrepancy(allocation.Share(0, "n0", 0b1111, 0b11), report, modes)
    assert text.endswith(reason) and bool(text) == bool(reason)
