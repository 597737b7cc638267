"""A reader gets everything, or an error that says the job was purged."""

import collections
import errno
import os
import subprocess

import pytest
from instance import TIMEOUT
from waiting import until

import flux.job
from flux.job import JobspecV1, JournalConsumer
from flux.job._control import Hold
from flux.job._submission import prepare, requests
from flux_modules.job_manager.requests.journal import MAX_BUFFERED_EVENTS

LINES = 2_000_000
SIMULATED = "--setattr=exec.test.run_duration=0.0001s"


def purge(handle):
    reply = handle.rpc("job-manager.purge", {"num_limit": 0, "force": True}).get()
    return reply["count"], reply["held"]


def finished(handle, *command):
    jobid = flux.job.submit(handle, JobspecV1.from_command(list(command)))
    flux.job.result(handle, jobid)
    return jobid


def past(consumer):
    return list(iter(lambda: (e := consumer.poll(TIMEOUT)).is_empty() or e, True))


@pytest.fixture(autouse=True)
def nothing_is_held_for_good(handle):
    yield
    until(lambda: purge(handle) == (0, 0))


@pytest.mark.parametrize(
    "command", [["job", "attach"], ["job", "attach", "--tail=9999999"], ["watch"]]
)
def test_a_command_that_is_read_slowly_shows_all_output(instance, handle, command):
    jobid = finished(handle, "seq", str(LINES))
    with subprocess.Popen(
        ["flux", *command, str(jobid)],
        env={**os.environ, "FLUX_URI": instance.uri(3)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
    ) as reader:
        assert reader.stdout.readline() == b"1\n"
        refused = instance.run("flux", "job", "purge", "--force", str(jobid))
        rest = reader.stdout.read()
    assert refused.returncode == 1 and "being read" in refused.stderr
    assert refused.stdout == "purged 0 inactive jobs, 1 remaining\n"
    assert reader.returncode == 0 and rest.split() == [b"%d" % n for n in range(2, LINES + 1)]


def test_a_watch_holds_its_own_job_alone_until_its_reader_has_gone(instance, handle):
    jobid = finished(handle, "seq", str(LINES))
    finished(handle, "true")
    with instance.connect(2) as other:
        assert flux.job.event_watch_async(other, jobid, "guest.output").get_event()
        assert purge(handle) == (1, 1)
    until(lambda: purge(handle) == (1, 0))


def test_a_reader_that_comes_too_late_is_told_of_the_purge(instance, handle):
    jobid = finished(handle, "echo", "hello")
    assert purge(handle) == (1, 0)
    for read in (flux.job.event_watch, flux.job.output_watch, flux.job.job_output, flux.job.result):
        with pytest.raises(FileNotFoundError, match="purged"):
            list(read(handle, jobid))
    attached = instance.run("flux", "job", "attach", str(jobid))
    assert attached.returncode == 1 and "purged" in attached.stderr
    with pytest.raises(FileNotFoundError, match=r"unknown job id$"):
        flux.job.result(handle, jobid + 1)


def test_a_submission_is_held_from_its_first_moment_until_it_is_released(handle):
    hold = Hold(handle)
    (payload,) = requests([prepare(JobspecV1.from_command(["true"]))] * 2)
    ids = handle.rpc("job-manager.submit", payload | {"hold": hold.name}).get()["ids"]
    for jobid in ids:
        flux.job.result(handle, jobid)
    assert purge(handle) == (0, 2)
    hold.release(ids[0])
    assert purge(handle) == (1, 1)
    hold.close()
    assert purge(handle) == (1, 0)


def test_a_slow_listing_and_a_slow_past_are_whole_and_hold_no_later_job(instance, handle):
    count = 2000
    instance.flux("submit", f"--cc=1-{count}", "--wait", "--quiet", SIMULATED, "true")
    ids = [job["id"] for job in flux.job.job_list(handle, count).get_jobs()]
    streaming = {"flags": flux.constants.FLUX_RPC_STREAMING}
    listing = handle.rpc("job-list.list", {"ids": ids * 3, "attrs": ["state"]}, **streaming)
    listing.wait_for(TIMEOUT)
    finished(handle, "true")
    assert purge(handle) == (1, count)
    journal = handle.rpc("job-manager.journal", {"full": True}, **streaming).wait_for(TIMEOUT)
    assert sum(len(page["jobs"]) for page in listing._stream()) == 3 * count
    assert purge(handle) == (0, count)
    cleaned = 0
    while not (item := journal._next()).get("sentinel"):
        cleaned += sum(job["events"][-1][1] == "clean" for job in item["jobs"])
    assert cleaned == count


def test_a_journal_reader_that_falls_far_behind_the_purging_gets_an_error(instance, handle):
    consumer = JournalConsumer(handle, include_sentinel=True).start()
    assert past(consumer) == []
    count = MAX_BUFFERED_EVENTS // 5
    instance.flux("submit", f"--cc=1-{count}", "--wait", "--quiet", SIMULATED, "true")
    assert purge(handle) == (count, 0)
    with pytest.raises(OSError, match="purged") as gap:
        while consumer.poll(TIMEOUT):
            pass
    assert gap.value.errno == errno.ESTALE


def test_a_journal_cursor_is_good_until_a_later_event_is_purged_even_after_a_restart(
    start, tmp_path
):
    def resumed(handle, since):
        return past(JournalConsumer(handle, since=since, include_sentinel=True).start())

    first = start(f"-Sstatedir={tmp_path / 'state'}")
    with first.connect() as handle:
        gone, kept = finished(handle, "true"), finished(handle, "true")
        times = collections.defaultdict(list)
        for event in resumed(handle, 0):
            times[event.jobid].append(event.timestamp)
    first.flux("job", "purge", "--force", gone)
    first.stop()
    with start(f"-Sstatedir={tmp_path / 'state'}").connect() as handle:
        for since in (0, times[gone][-1]):
            assert [event.timestamp for event in resumed(handle, since)] == times[kept]
        with pytest.raises(OSError, match="purged"):
            resumed(handle, times[gone][-2])


def test_a_parent_stays_while_a_job_that_depends_on_it_waits(instance, handle):
    parent = finished(handle, "true")
    other = instance.flux("submit", "--urgency=hold", "true")
    both = [f"--dependency=afterok:{jobid}" for jobid in (parent, other)]
    child = instance.flux("submit", *both, "true")
    assert purge(handle) == (0, 1)
    instance.flux("job", "urgency", other, "default")
    assert flux.job.result(handle, child).result == "COMPLETED"
    assert purge(handle) == (3, 0)
