"""Jobs of a sweep share what they can, and are each what parsing them alone would give."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flux.job import JobspecV1
from flux_common.formats.jobspec.spec import cached_spec, parse_spec

words = st.text() | st.sampled_from(['"]', '"tasks":[{"command":', "\0", "\udcff", 7, None, ["a"]])


def text_of(command, decoy=None):
    jobspec = JobspecV1.from_command(["true"], environment={}).jobspec
    jobspec["tasks"][0]["command"] = command
    if decoy is not None:
        attributes = jobspec.pop("attributes") | {"user": {"tasks": [{"command": decoy}]}}
        jobspec = {"attributes": attributes, **jobspec}
    return json.dumps(jobspec, separators=(",", ":"))


def outcome(parse, text):
    try:
        return parse(text)
    except OSError as error:
        return str(error)


@given(st.lists(words, max_size=4) | words, st.none() | st.lists(words), st.booleans())
def test_the_result_is_that_of_parsing(command, decoy, truncated):
    text = text_of(command, decoy)[: -30 if truncated else None]
    assert outcome(cached_spec, text) == outcome(parse_spec, text)


@pytest.mark.parametrize("part", ["demand", "exec_options", "listed"])
def test_jobs_that_differ_in_arguments_share_the_rest(part):
    one, other = (cached_spec(text_of(["echo", word])) for word in "ab")
    assert (one.program.command, other.program.command) == (["echo", "a"], ["echo", "b"])
    assert getattr(one, part) is getattr(other, part)
