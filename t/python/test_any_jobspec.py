"""Any jobspec, constraint or R is refused with a sentence, or survives all that is done to it."""

import json

import pytest
from hypothesis import given, settings
from strange_values import damaged, may_refuse, single_changes

import flux.job
from flux_common.formats.allocation import decode_r, encode_r, shares_of
from flux_common.formats.jobspec.constraints import (
    constraint_text,
    matching_ranks,
    parse_constraint,
)
from flux_common.formats.jobspec.program import decode_program
from flux_common.formats.jobspec.spec import cached_spec, check_environment, parse_spec
from flux_common.formats.jobspec.stored import StoredJobspec
from flux_common.protocol.wire import dumps, loads
from flux_modules.job_manager.requests import filters

CONSTRAINT = {"or": [{"properties": ["a", "^b"]}, {"not": [{"hostlist": ["h[1-2]"]}]}]}
CONSTRAINT["and"] = [{"ranks": ["0-3"]}]
OPTIONS = {
    "output": {
        "stdout": {"type": "file", "path": "out", "label": True, "buffer": {"type": "line"}},
        "mode": "append",
        "limit": "1M",
    },
    "input": {"stdin": {"type": "file", "path": "in"}},
    "cpu-affinity": "map:0-1;0x3",
    "pmi": "simple",
    "rlimit": {"nofile": 100},
    "oom": {"adjust": 1},
    "env-expand": {"A": "{{id}}"},
    "stage-in": {"names": "a", "pattern": "*", "destination": "local:d"},
    "pty": {"ranks": "0", "interactive": 1},
    "per-resource": {"type": "node", "count": 1},
    "taskmap": {"scheme": "manual", "value": "[[0,1,1,1]]"},
    "exit-timeout": "1s",
    "signal": {"signum": 10, "timeleft": 1},
}
SYSTEM = {
    "duration": 60,
    "cwd": "/",
    "job": {"name": "name"},
    "bank": "bank",
    "memory": 1000,
    "retries": 1,
    "constraints": CONSTRAINT,
    "dependencies": [{"scheme": "singleton"}, {"scheme": "begin-time", "value": "1"}],
    "files": {
        "text": {"mode": 0o100600, "encoding": "utf-8", "data": "text"},
        "json": {"mode": 0o100600, "data": {"a": 1}},
        "hole": {"mode": 0o100600, "size": 1},
        "link": {"mode": 0o120777, "data": "text"},
    },
    "exec": {"test": {"run_duration": "1ms", "wait_status": 0}},
    "shell": {"options": OPTIONS},
}
SLOT = {"type": "slot", "count": 1, "label": "task", "with": [{"type": "core", "count": 1}]}
JOBSPEC = {
    "version": 1,
    "resources": [{"type": "node", "count": 1, "with": [SLOT]}],
    "tasks": [{"command": ["true", "word"], "slot": "task", "count": {"total": 1}}],
    "attributes": {"system": SYSTEM, "user": {"a": "b"}},
}
R = {
    "version": 1,
    "execution": {
        "R_lite": [{"rank": "0-1", "children": {"core": "0-3", "gpu": "0"}}],
        "nodelist": ["h[0-1]"],
        "properties": {"a": "1"},
    },
}
FILTER = {
    "or": [{"name": ["a"]}, {"states": ["run", 2]}, {"not": [{"results": ["failed"]}]}],
    "and": [{"hostlist": ["h[0-1]"]}, {"ranks": ["0-1", 3]}, {"t_run": [">1"]}, {"userid": [0]}],
}
SUMMARY = {"state": 16, "name": "a", "nodelist": "h0", "ranks": "[0-1]", "t_run": 2.0}


def with_system(**attributes):
    return json.dumps(JOBSPEC | {"attributes": {"system": SYSTEM | attributes}})


def accepts_jobspec(jobspec):
    text, spec = json.dumps(jobspec), None
    with may_refuse(OSError):
        spec = cached_spec(text)
    if spec:
        assert spec == parse_spec(text)
        loads(dumps([spec.demand, spec.exec_options, spec.listed, spec.dependencies]))
        json.dumps([spec.demand, spec.listed, spec.dependencies], allow_nan=False)
        hash(spec.demand)
        dumps(constraint_text(spec.demand.constraint))
        assert 0 <= matching_ranks(spec.demand.constraint, 0xF, lambda _: 1, lambda _: 2) <= 0xF
        assert decode_program(spec.program_data).encode() == spec.program_data
        json.loads(StoredJobspec.decode(StoredJobspec(text, None, {}).encode()).whole("{}"))
    return bool(spec)


def accepts_environment(variables):
    with may_refuse(OSError):
        check_environment(variables)
        return True
    return False


def accepts_r(r):
    shares = None
    with may_refuse(ValueError):
        shares = shares_of(r)
    if shares is not None:
        dumps(shares)
        assert decode_r(encode_r(shares)) == shares
    return shares is not None


def accepts_filter(constraint):
    wanted = None
    with may_refuse(OSError):
        wanted = filters.parse(constraint, 0)
    if wanted:
        assert wanted.matches(SUMMARY) in (True, False)
        assert 0 <= wanted.statuses < 1 << 12
    return bool(wanted)


each_format = pytest.mark.parametrize(
    ("accepts", "valid"),
    [
        (accepts_jobspec, JOBSPEC),
        (accepts_environment, {"A": "b"}),
        (accepts_r, R),
        (accepts_filter, FILTER),
    ],
    ids=["jobspec", "environment", "R", "filter"],
)


@each_format
def test_any_one_change(accepts, valid):
    assert accepts(valid)
    assert set(map(accepts, single_changes(json.loads(json.dumps(valid))))) == {True, False}


@each_format
def test_several_changes(accepts, valid):
    @settings(max_examples=150)
    @given(damaged(valid))
    def check(value):
        accepts(value)

    check()


def test_an_instance_takes_and_lists_every_jobspec_that_parses(start):
    texts = {json.dumps(jobspec) for jobspec in single_changes(json.loads(json.dumps(JOBSPEC)))}
    texts = [text for text in sorted(texts) if accepts_jobspec(json.loads(text))]
    instance = start()
    with instance.connect() as handle:
        for submitted in [flux.job.submit_async(handle, text) for text in texts]:
            with may_refuse(OSError):
                submitted.get_id()
    instance.flux("run", "true")
    instance.flux("jobs", "-a", "-c0", errors="replace")
    instance.flux("cancel", "--all")
    instance.flux("queue", "drain")
    listed = instance.flux("jobs", "-a", "-c0", "--json")
    assert len(json.loads(listed)["jobs"]) > len(texts) / 2


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ({"constraints": {"properties": ["\ud800"]}}, "not valid text"),
        ({"constraints": {"hostlist": [f"h{n}-[0-99999]" for n in range(9999)]}}, "hosts in all"),
        ({"shell": {"options": {"cpu-affinity": "map:0x1" + "," * 10**6}}}, "65536 characters"),
        ({"files": {"a": {"mode": 0o120777, "data": "\0"}}}, "NUL"),
    ],
    ids=["surrogate", "hosts", "map", "link"],
)
def test_what_could_only_do_harm_later_is_refused(attributes, reason):
    with pytest.raises(OSError, match=reason):
        parse_spec(with_system(**attributes))


def test_a_program_too_large_to_launch_is_refused():
    text = with_system(files={"a": {"mode": 0o100600, "data": "HERE"}})
    with pytest.raises(OSError, match="over 24 MiB"):
        parse_spec(text.replace("HERE", "é" * 6_000_000))


def test_many_ranks_cost_no_more_than_their_text():
    odd = ",".join(map(str, range(1, 1 << 19, 2)))
    constraint = parse_constraint({"ranks": [odd, *["1048575"] * 50_000]})
    assert matching_ranks(constraint, 0xFF, int, int) == 0xAA


def test_short_texts_cannot_stand_for_endless_work():
    with pytest.raises(OSError, match="hosts in all"):
        filters.parse({"or": [{"hostlist": ["h[0-65535]"]}] * 9999}, 0)
    many = {f"p{n}": "0-9999" for n in range(9999)}
    with pytest.raises(ValueError, match="ranks in all"):
        shares_of(R | {"execution": R["execution"] | {"properties": many}})


def test_a_stored_jobspec_with_a_byte_that_is_not_utf8_is_json():
    assert json.loads(StoredJobspec('["\udcff"]', None, {}).whole(None)) == ["\udcff"]
