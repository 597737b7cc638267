import concurrent.futures
import errno
import os
import pickle
import sys
import threading

import pytest

import flux.job
from flux.job import FluxExecutor, JobException, JobspecV1

LIFE = ["submit", "depend", "priority", "alloc", "start", "finish", "release", "free", "clean"]


def shell(script):
    return JobspecV1.from_command(["sh", "-c", script])


def record_events(future):
    names = []
    for name in future.EVENTS:
        future.add_event_callback(name, lambda _, event: names.append(event.name))
    return names


@pytest.fixture
def executor(instance):
    with FluxExecutor(handle_kwargs={"url": instance.uri()}) as running:
        yield running


def test_results(executor):
    futures = [executor.submit(shell(script)) for script in ("true", "exit 3", "kill -9 $$")]
    assert [future.result() for future in futures] == [0, 3, 128 + 9]
    assert len(concurrent.futures.wait(futures).done) == 3


def test_a_job_that_cannot_start_raises(executor):
    error = executor.submit(JobspecV1.from_command(["/no/such"])).exception()
    assert isinstance(error, JobException) and error.severity == 0 and error.timestamp > 0
    assert str(pickle.loads(pickle.dumps(error))) == f"job.exception: type=exec: {error.note}"


def test_a_bad_job_affects_no_other_of_its_batch(executor):
    unsatisfiable = JobspecV1.from_command(["true"], cores_per_task=100_000)
    huge, odd = shell("true"), shell("true")
    huge.setattr("user.pad", "x" * (33 << 20))
    odd.setattr("user.set", {1})
    bad = [{"jobspec": spec} for spec in (None, "{}", "{", 7, unsatisfiable, huge, odd)]
    bad += [{"jobspec": shell("true"), "urgency": urgency} for urgency in (99, "high", None)]
    pairs = [(executor.submit(**one), executor.submit(shell("true"))) for one in bad]
    for refused, accepted in pairs:
        assert isinstance(refused.exception(), OSError)
        with pytest.raises(RuntimeError, match="could not be submitted"):
            refused.jobid()
        assert accepted.result() == 0


def test_callbacks_that_raise_affect_nothing(executor, caplog):
    future = executor.submit(shell("true"))
    future.add_jobid_callback(lambda _: 1 / 0).add_event_callback("start", lambda *_: sys.exit(1))
    future.add_done_callback(lambda _: sys.exit(1))
    names = record_events(future)
    executor.shutdown()
    assert sorted(names) == sorted(LIFE) and future.result() == 0
    assert len(caplog.records) == 3


def test_a_callback_that_would_wait_for_ever_raises(executor, handle):
    held, errors = executor.submit(shell("true"), urgency=0), []

    def wait(future, _):
        try:
            future.result()
        except RuntimeError as error:
            errors.append(error)

    held.add_event_callback("exception", wait)
    flux.job.cancel(handle, held.jobid())
    assert held.exception().type == "cancel"
    assert "its own executor" in str(errors[0])


def test_a_jobspec_is_taken_as_it_was_at_submit(executor):
    jobspec, futures = shell("exit $CODE"), []
    for code in range(20):
        jobspec.environment["CODE"] = code
        futures.append(executor.submit(jobspec))
    assert [future.result() for future in futures] == list(range(20))


def test_cancel_succeeds_until_the_job_is_sent(executor, handle):
    blocked, release = threading.Event(), threading.Event()
    sent = executor.submit(shell("true"), urgency=0)
    sent.add_event_callback("exception", lambda *_: blocked.set() or release.wait())
    flux.job.cancel(handle, sent.jobid())
    blocked.wait()
    unsent, rest = executor.submit(shell("true")), executor.submit(shell("true"))
    assert unsent.cancel() and not sent.cancel()
    executor.shutdown(wait=False, cancel_futures=True)
    release.set()
    assert len(concurrent.futures.wait([unsent, rest], 60).done) == 2 and rest.cancelled()
    with pytest.raises(concurrent.futures.CancelledError):
        unsent.jobid()
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(shell("true"))


def test_attach_and_late_callbacks_replay_the_past(executor):
    first = executor.submit(shell("exit 5"))
    attached = [executor.attach(form) for form in (first.jobid(), str(first.jobid()))]
    unknown = [executor.attach(12345), executor.attach("not an id")]
    executor.shutdown()
    for future in (first, *attached):
        assert (future.result(), future.jobid()) == (5, first.jobid())
        assert sorted(record_events(future)) == sorted(LIFE)
    assert all(isinstance(future.exception(), ValueError) for future in unknown)
    with pytest.raises(ValueError, match="not one of"):
        first.add_event_callback("begin", print)


def test_threads_share_an_executor(instance):
    before = len(os.listdir("/proc/self/fd"))
    with (
        FluxExecutor(threads=3, handle_args=(instance.uri(),)) as executor,
        concurrent.futures.ThreadPoolExecutor(8) as threads,
    ):
        codes = threads.map(lambda n: executor.submit(shell(f"exit {n}")).result(), range(100))
        assert list(codes) == list(range(100))
    assert len(os.listdir("/proc/self/fd")) <= before


def test_jobs_are_followed_through_a_reload_of_the_job_manager(executor, handle):
    future = executor.submit(shell("exit 2"), urgency=0)
    names = record_events(future)
    jobid = future.jobid()
    for action in ("remove", "load"):
        handle.rpc(f"module.{action}", {"name": "job-manager"}).get()
    handle.rpc("job-manager.urgency", {"id": int(jobid), "urgency": 16}).get()
    executor.shutdown()
    assert future.result() == 2
    logged = [event.name for event in flux.job.event_watch(handle, jobid)]
    assert sorted(names) == sorted(name for name in logged if name in future.EVENTS)


def test_a_program_waits_at_exit_for_its_jobs(instance, tmp_path):
    program = f"""if True:
        from flux.job import FluxExecutor, JobspecV1
        future = FluxExecutor().submit(JobspecV1.from_command(["touch", "{tmp_path}/ran"]))
        future.add_done_callback(lambda done: print(done.result()))
    """
    assert instance.run(sys.executable, "-c", program).stdout == "0\n"
    assert (tmp_path / "ran").exists()


def test_no_broker():
    with pytest.raises(OSError) as caught:
        FluxExecutor(handle_args=["local:///no/such/socket"])
    assert caught.value.errno == errno.ENOENT


def test_a_forked_child_is_told_that_it_has_no_executor(instance):
    program = """if True:
        import os, flux.job
        executor = flux.job.FluxExecutor()
        if not os.fork():
            executor.submit(flux.job.JobspecV1.from_command(["true"])).result(10)
        os.wait()
    """
    assert "does not survive fork" in instance.run(sys.executable, "-c", program).stderr
