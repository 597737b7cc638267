import datetime
import json
import pickle
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flux.job import JobID, Jobspec, JobspecV1, validate_jobspec

YAML = """\
version: 1
resources:
  - {type: slot, count: 2, label: task, with: [{type: core, count: 3}]}
tasks:
  - {command: [echo, é], slot: task, count: {per_slot: 1}}
attributes:
  system: {duration: 60}
"""


@given(st.integers(0, 2**64 - 1))
def test_a_job_id_survives_each_of_its_forms(number):
    jobid = JobID(number)
    for form in ("f58", "f58plain", "dec", "hex", "dothex", "kvs"):
        text = getattr(jobid, form)
        assert (JobID(text), JobID(text).orig) == (number, text)
    assert (str(jobid), f"{jobid}", hash(jobid)) == (jobid.f58, jobid.f58, hash(number))
    assert (json.dumps(jobid), pickle.loads(pickle.dumps(jobid)).f58) == (str(number), jobid.f58)


@pytest.mark.parametrize("bad", ["", "f0", "x", "-1", -1, 2**64, "fzzzzzzzzzzz", 1.5, None])
def test_what_is_no_job_id_is_refused(bad):
    with pytest.raises(ValueError, match="not a job id"):
        JobID(bad)


@pytest.mark.parametrize(
    ("jobspec", "counts"),
    [
        (JobspecV1.from_command(["a"], 4, 2, 0), {"slot": 4, "core": 8}),
        (JobspecV1.from_command(["a"], 5, 1, 1, 2), {"node": 2, "slot": 6, "core": 6, "gpu": 6}),
        (JobspecV1.per_resource(["a"], 8, 2, "node", 3), {"node": 2, "slot": 2, "core": 8}),
        (JobspecV1.from_nest_command(["a"], 3, 2), {"slot": 3, "core": 6}),
        (JobspecV1.from_batch_command("#!/bin/sh\n", "a", conf="x=1"), {"slot": 1, "core": 1}),
    ],
)
def test_the_factories_make_valid_jobspecs(jobspec, counts):
    assert jobspec.resource_counts() == counts
    assert validate_jobspec(jobspec.dumps())[1].jobspec == jobspec.jobspec


@pytest.mark.parametrize(
    "make",
    [
        lambda: JobspecV1.from_command("sleep 1"),
        lambda: JobspecV1.from_command([]),
        lambda: JobspecV1.from_command(["sleep", 1]),
        lambda: JobspecV1.from_command(["a"], 0),
        lambda: JobspecV1.from_command(["a"], 1, num_nodes=2),
        lambda: JobspecV1.from_command(["a"], duration=-1),
        lambda: JobspecV1.from_command(["a"], duration="soon"),
        lambda: JobspecV1.from_command(["a"], output=3),
        lambda: JobspecV1.per_resource(["a"], 4, None, "rack", 1),
        lambda: JobspecV1.from_batch_command("echo", "a"),
        lambda: JobspecV1([], [], {}),
        lambda: JobspecV1([{"type": "core"}], [], {"system": {"duration": 0}}),
        lambda: JobspecV1.from_yaml_stream(""),
        lambda: JobspecV1.from_yaml_stream("a: [\n"),
        lambda: JobspecV1.from_yaml_stream("[" * 100_000),
        lambda: JobspecV1.from_yaml_stream(YAML + "extra: 1"),
        lambda: validate_jobspec(JobspecV1([], [], {"system": {"duration": 0}})),
    ],
)
def test_bad_jobspecs_are_refused_in_one_line(make):
    with pytest.raises((ValueError, TypeError)) as caught:
        make()
    assert "\n" not in str(caught.value)


def test_attributes():
    jobspec = JobspecV1.from_command(["a"])
    assert (jobspec.cwd, jobspec.stdout, jobspec.duration) == (None, None, 0)
    jobspec.cwd, jobspec.stdout, jobspec.mine = Path("/d"), Path("out"), "kept"
    for duration in (90, "1.5m", datetime.timedelta(seconds=90)):
        jobspec.duration = duration
        assert jobspec.duration == 90
    jobspec.attributes["user"] = {"a": 1}
    jobspec.setattr("user.b.c", 2)
    copy = pickle.loads(pickle.dumps(jobspec))
    assert (copy.cwd, copy.output, copy.mine) == ("/d", "out", "kept")
    assert json.loads(copy.dumps())["attributes"]["user"] == {"a": 1, "b": {"c": 2}}
    with pytest.raises(KeyError):
        copy.getattr("absent")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_yaml_as_it_is_really_saved(tmp_path, encoding, newline):
    (tmp_path / "job.yaml").write_text(YAML, encoding, newline=newline)
    for kind in (Jobspec, JobspecV1):
        jobspec = kind.from_yaml_file(tmp_path / "job.yaml")
        assert (jobspec.tasks[0]["command"], jobspec.duration) == (["echo", "é"], 60)


def test_json_with_tabs_and_exponents_is_read_as_json():
    jobspec = JobspecV1.from_command(["😀"], duration=1e20)
    assert JobspecV1.from_yaml_stream(jobspec.dumps(indent="\t")).jobspec == jobspec.jobspec
