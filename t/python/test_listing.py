"""Listings of more jobs than fit in a page of the index."""

import errno
import itertools
import json
import os
import pickle
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flux import constants
from flux.idset import IDset
from flux.job import JobID
from flux.job.info import JobInfo, resulttostr, statetostr
from flux.job.list import JobList, get_job, job_list, job_list_id, job_list_inactive
from flux.job.stats import JobStats

HELD, DONE = 1100, 60


@pytest.fixture(scope="module")
def everything(instance):
    """The raw listing of an instance in which nothing changes any more."""
    brief = "--setattr=exec.test.run_duration=0.005s"
    instance.flux("submit", f"--cc=1-{DONE}", "--wait", "--job-name=done", brief, "true")
    instance.flux("submit", "--wait", "--job-name=wide", "-N3", brief, "true")
    instance.run("flux", "submit", "--wait", "--job-name=bad", "false")
    held = instance.flux("submit", f"--cc=1-{HELD + 1}", "--urgency=0", "--job-name=held", "true")
    instance.flux("cancel", held.split()[-1])
    busy = instance.flux("submit", "--job-name=busy", "sleep", "300")
    instance.flux("job", "hostpids", busy)
    with instance.connect() as handle:
        return job_list(handle, 0).get_jobs()


def holds(constraint, job):
    """RFC 43, the plain way."""
    ((name, values),) = constraint.items()
    if name in ("and", "not"):
        return all(holds(value, job) for value in values) == (name == "and")
    if name == "or":
        return not values or any(holds(value, job) for value in values)
    if name == "states":
        return any(JobList.STATES[value] & job["state"] for value in values)
    if name == "results":
        return resulttostr(job.get("result", 0), "l") in values
    if name == "ranks":
        return any(int(value) in IDset(job.get("ranks", "")) for value in values)
    return job.get(name) in values


def term(name, *choices):
    return st.lists(st.sampled_from(choices), min_size=1, max_size=2).map(lambda v: {name: v})


constraints = st.recursive(
    term("states", *JobList.STATES)
    | term("results", *JobList.RESULTS)
    | term("name", "done", "held", "bad", "hel", "name")
    | term("ranks", "0", "2", "9")
    | term("userid", os.getuid(), os.getuid() + 1),
    lambda inner: st.dictionaries(
        st.sampled_from(["and", "or", "not"]), st.lists(inner, max_size=3), min_size=1, max_size=1
    ),
    max_leaves=5,
)


def test_every_job_is_listed_once_in_order(everything):
    runs = itertools.groupby(everything, lambda job: (statetostr(job["state"]), job["name"]))
    assert [(*key, len(list(jobs))) for key, jobs in runs] == [
        ("SCHED", "held", HELD),
        ("RUN", "busy", 1),
        ("INACTIVE", "held", 1),
        ("INACTIVE", "bad", 1),
        ("INACTIVE", "wide", 1),
        ("INACTIVE", "done", DONE),
    ]
    pending = [job["id"] for job in everything[:HELD]]
    assert pending == sorted(set(pending))


def test_a_constraint_selects_what_its_plain_reading_does(handle, everything):
    @settings(max_examples=80)
    @given(constraints, st.sampled_from([0, 1, 1050, HELD + 3]))
    def check(constraint, limit):
        expected = [job["id"] for job in everything if holds(constraint, job)][: limit or None]
        listed = job_list(handle, limit, constraint=constraint).get_jobs()
        assert [job["id"] for job in listed] == expected

    check()


def test_jobs_that_move_during_a_listing_are_listed_once(start):
    instance = start()
    instance.flux("queue", "stop")
    ids = instance.flux("submit", f"--cc=1-{HELD}", "true").split()
    # One large job makes the responses short, so the stream runs out of credit in its first page.
    instance.flux("job", "memo", ids[0], f"bulk={'x' * 60_000}")
    with instance.connect() as handle:
        stream = handle.rpc("job-list.list", {}, flags=constants.FLUX_RPC_STREAMING).wait_for(60)
        instance.flux("job", "urgency", ids[-1], "expedite")
        instance.flux("job", "urgency", ids[1], "hold")
        instance.flux("cancel", ids[2], ids[-2])
        listed = [job["id"] for part in stream._stream() for job in part["jobs"]]
    assert sorted(listed) == list(map(JobID, ids))


def test_json_is_the_same_in_pages_as_whole(instance, everything):
    def listed(*options):
        return [job["id"] for job in json.loads(instance.flux("jobs", "--json", *options))["jobs"]]

    ids = [job["id"] for job in everything]
    assert listed("-ac0") == listed("-aRc0") == ids
    assert listed("-a") == ids[:1000]
    assert listed("--name=none") == []


def test_pgrep_warns_only_of_a_limit_that_was_not_asked_for(instance, everything):
    assert f"{HELD} jobs match" in instance.run("flux", "pgrep", "held").stderr
    asked = instance.run("flux", "pgrep", "-c2", "held")
    assert (len(asked.stdout.split()), asked.stderr) == (2, "")


def test_times_select_jobs(handle, everything):
    wide = next(job for job in everything if job["name"] == "wide")
    later = job_list_inactive(handle, since=wide["t_inactive"]).get_jobinfos()
    assert [job.name for job in later] == ["held", "bad"]
    started = job_list(handle, constraint={"t_run": [f">={wide['t_run']}"]}).get_jobinfos()
    assert [job.name for job in started] == ["busy", "bad", "wide"]


def test_the_public_topic_gives_the_attributes_asked_for(handle, everything):
    request = {"max_entries": 1, "attrs": ["name"], "constraint": {"states": ["run"]}}
    jobs = handle.rpc("job-list.list", request).get()["jobs"]
    assert jobs == [{"id": everything[HELD]["id"], "name": "busy"}]
    known = handle.rpc("job-list.list-attrs", {}).get()["attrs"]
    assert {name for job in everything for name in job} - set(known) == {"id"}


@pytest.mark.parametrize("limit", [1, 0])
def test_the_public_topic_streams_when_asked_to(handle, everything, limit):
    request = {"max_entries": limit, "attrs": ["all"]}
    stream = handle.rpc("job-list.list", request, flags=constants.FLUX_RPC_STREAMING)
    first, *rest = stream._stream()
    assert first["version"] == 1
    assert [job for part in (first, *rest) for job in part["jobs"]] == everything[: limit or None]


@pytest.mark.parametrize(
    "request_",
    [
        {"attrs": ["nmae"]},
        {"attrs": [[]]},
        {"max_entries": -1},
        {"constraint": {"name": "x"}},
        {"constraint": {"name": [{}]}},
        {"constraint": {"color": ["red"]}},
        {"constraint": {"states": ["asleep"]}},
        {"constraint": {"t_run": ["5"]}},
        {"constraint": {"hostlist": ["n[0-999999]"]}},
    ],
)
def test_a_bad_request_is_refused(handle, request_):
    with pytest.raises(OSError) as refusal:
        handle.rpc("job-list.list", request_).get()
    assert refusal.value.errno == errno.EINVAL


def test_ids_are_listed_in_the_order_given(handle, everything):
    ids = [job["id"] for job in reversed(everything)]
    query = JobList(handle, ids=[*ids[:5], 7, *ids[5:]])
    assert [job.id for job in query.jobs()] == ids
    assert query.errors == ["JobID 7 unknown"]


def test_one_job_is_read_as_data_or_as_an_object(handle, everything):
    bad = next(job["id"] for job in everything if job["name"] == "bad")
    job = get_job(handle, bad)
    assert (job["status"], job["returncode"], job["queue"]) == ("FAILED", 1, "")
    assert job["id"] == JobID(job["jobid"]) == bad
    info = pickle.loads(pickle.dumps(job_list_id(handle, bad).get_jobinfo()))
    assert (info.state, info.result_id) == ("INACTIVE", constants.FLUX_JOB_RESULT_FAILED)
    assert get_job(handle, 7) is None


def test_listings_and_stats_work_from_the_reactor(handle, everything):
    seen = []
    job_list(handle, 0).then(lambda listing: seen.append(len(listing.get_jobs())))
    handle.reactor_run()
    JobStats(handle).update(lambda s, out: out.extend((s.pending, s.running, s.failed)), out=seen)
    handle.reactor_run()
    assert seen == [len(everything), HELD, 1, 1]


def test_an_instance_that_never_answers_has_empty_fields(tmp_path, monkeypatch):
    monkeypatch.setattr("flux.job._instance._ANSWER_SECONDS", 0.05)
    monkeypatch.chdir(tmp_path)
    with socket.create_server("stuck", family=socket.AF_UNIX) as server:
        annotations = {"user": {"uri": "local://stuck"}}
        job = JobInfo({"id": 1, "state": constants.FLUX_JOB_STATE_RUN, "annotations": annotations})
        assert f"{job.instance.stats}" == ""
        server.setblocking(False)
        server.accept()[0].close()


def test_a_timeline_has_each_job_on_each_of_its_nodes_in_a_free_lane(instance, everything):
    events = json.loads(instance.flux("jobs", "--timeline=-"))["traceEvents"]
    nodes = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    slices = [event for event in events if event["ph"] == "X"]
    assert sorted((JobID(s["args"]["id"]), nodes[s["pid"]]) for s in slices) == sorted(
        (job["id"], f"{os.uname().nodename} (rank {rank})")
        for job in everything
        for rank in IDset(job.get("ranks", ""))
    )
    slices.sort(key=lambda s: (s["tid"], s["ts"]))
    for first, second in itertools.pairwise(slices):
        assert first["tid"] != second["tid"] or first["ts"] + first["dur"] <= second["ts"]
    assert len({s["tid"] for s in slices}) < len(slices)
