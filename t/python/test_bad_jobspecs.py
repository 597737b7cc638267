"""Whatever is wrong with a jobspec, it is refused with a sentence, and the next job runs."""

import errno
import json
from functools import reduce
from operator import getitem

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from strange_values import paths_in

import flux.job
from flux_common.formats.jobspec.spec import MAX_JOBSPEC, parse_spec

STRANGE = [None, True, -1, 0, 1, 2**70, 1.5, 1e308, "", "x", "\0", "\ud800", "0-9", [], [[]], {}]
STRANGE += [[1], ["x"], [{}], {"x": None}, {"": []}, "inf", "nan", float("inf"), float("nan")]


@pytest.fixture(scope="module")
def rich_jobspec(instance):
    (instance.directory / "added").write_text("text")
    options = """-N1 -n1 -g1 -t1m --job-name=name --queue=q --mem=1M --retries=1 --signal=USR1@1s
        --dependency=afterok:1 --dependency=singleton --begin-time=+1h --taskmap=cyclic:2
        --requires=(a|-b)&host:h[1-2]&rank:0 --add-file=added --rlimit=nofile=100 --input=in
        --output=out --error=err --label-io -opty -oexit-timeout=1s -oexit-on-error -opmi=off
        -ocpu-affinity=per-task -ogpu-affinity=per-task -ooutput.limit=1M --env=-* --env=A={{id}}
        --setattr=exec.test.run_duration=1s --setattr=user.a=b"""
    return instance.flux("submit", "--dry-run", *options.split(), "true")


def test_every_field_takes_or_refuses_every_strange_value(rich_jobspec):
    refused = 0
    for *parents, key in paths_in(json.loads(rich_jobspec)):
        for value in STRANGE:
            jobspec = json.loads(rich_jobspec)
            reduce(getitem, parents, jobspec)[key] = value
            try:
                parse_spec(json.dumps(jobspec))
            except OSError as error:
                assert error.errno and "\n" not in error.strerror, (parents, key, value)
                refused += 1
    assert refused > 1000


@settings(max_examples=50)
@given(st.data())
def test_a_jobspec_that_is_cut_short_is_refused(instance, rich_jobspec, data):
    length = data.draw(st.integers(0, len(rich_jobspec) - 1))
    with instance.connect() as handle, pytest.raises((OSError, ValueError), match="JSON"):
        flux.job.submit(handle, rich_jobspec[:length])


@pytest.mark.parametrize(
    ("user", "reason"),
    [(json.dumps("x" * MAX_JOBSPEC), "limit of 8 MiB"), ("[" * 900 + "]" * 900, "nest")],
    ids=["long", "deep"],
)
def test_a_jobspec_past_a_limit_is_refused_by_name(handle, user, reason):
    jobspec = flux.job.JobspecV1.from_command(["true"])
    jobspec.setattr("user.value", "HERE")
    with pytest.raises(OSError, match=reason) as caught:
        flux.job.submit(handle, jobspec.dumps().replace('"HERE"', user))
    assert caught.value.errno == errno.EINVAL
    assert flux.job.result(handle, flux.job.submit(handle, jobspec)).returncode == 0


@pytest.mark.parametrize("value", STRANGE[:10] + STRANGE[12:20], ids=ascii)
@pytest.mark.parametrize("field", ["specs", "environments", "jobs"])
def test_a_malformed_submission_is_answered(handle, field, value):
    good = flux.job.JobspecV1.from_command(["true"]).dumps()
    request = {"specs": [good], "environments": ['{"A":"b"}'], "jobs": [[0, 0, {}, 0, 0]]}
    try:
        (answer,) = handle.rpc("job-manager.submit", request | {field: [value]}).get()["ids"]
    except OSError as error:
        answer = [error.errno]
    assert answer[0] in (errno.EPROTO, errno.EINVAL)
