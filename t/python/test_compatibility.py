"""What real workflow tools rely on in Flux's Python interface, by the name that they use."""

import concurrent.futures
import errno
import gc
import inspect
import os
import pickle
import subprocess
import sys

import pytest

import flux

TRUE = flux.job.JobspecV1.from_command(["true"])
JOB_NAMES = """
    submit submit_async submit_get_id cancel cancel_async kill kill_async wait wait_async result
    result_async event_watch event_watch_async event_wait job_list job_list_id JobList JobInfo
    get_job job_output job_kvs job_kvs_lookup timeleft JournalConsumer FluxExecutor
    FluxExecutorFuture JobException JobID JobspecV1
"""


def python(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60).strip()


def test_import_flux_reaches_everything():
    reachable = """
        job job.list job.event job.executor constants resource.list.resource_list kvs.get kvs.put
        kvs.commit kvs.exists kvs.KVSDir kvs.KVSTxn idset.IDset hostlist.Hostlist core.handle.Flux
        job.event.JobException job.executor.FluxExecutor brokermod.BrokerModule aio.connect
    """
    listed = python(
        f"import flux; print(*dir(flux.job)); flux.{', flux.'.join(reachable.split())}"
    ).split()
    assert set(JOB_NAMES.split()) <= set(listed)
    assert all(getattr(flux.job, name) is not None for name in listed if name[0] != "_")
    assert os.path.isfile(flux.__file__)


def test_names_that_are_both_a_module_and_what_is_in_it():
    code = "from flux.job.JobID import JobID; from flux.job.wait import wait; import flux.job"
    assert python(f"{code}; print(flux.job.JobID is JobID, flux.job.wait is wait)") == "True True"


def test_connecting(instance, monkeypatch):
    assert flux.Flux(instance.uri(1).encode(), 0).attr_get("rank") == "1"
    monkeypatch.setenv("FLUX_URI", instance.uri(2))
    assert flux.Flux(url=None, flags=0).attr_get("rank") == "2"
    with pytest.raises(OSError, match="flags=1 is not supported"):
        flux.Flux(flags=1)
    monkeypatch.delenv("FLUX_URI")
    for url in (None, "local:///no/such/socket"):
        with pytest.raises(FileNotFoundError):
            flux.Flux(url)


def test_a_future_keeps_its_handle_and_a_request_needs_no_future(instance, handle):
    future = flux.job.submit_async(instance.connect(), TRUE, urgency=0)
    gc.collect()
    jobid = flux.job.submit_get_id(future)
    flux.job.cancel_async(instance.connect(), jobid)
    gc.collect()
    assert flux.job.result(handle, jobid).result == "CANCELED"


def test_rpc_errors_and_raw_topics(handle):
    with pytest.raises(OSError) as caught:
        handle.rpc("no.such").get()
    assert str(caught.value) == "[Errno 38] No service matching no.such is registered"
    jobid = flux.job.submit(handle, TRUE)
    assert handle.rpc("job-manager.drain").get() is None
    assert handle.rpc("config.get").get() == handle.conf_get() == {}
    listing = handle.rpc("job-list.list", {"max_entries": 1, "attrs": ["state"]}).get()
    assert listing == {"jobs": [{"id": jobid, "state": flux.constants.FLUX_JOB_STATE_INACTIVE}]}
    assert handle.rpc(topic="broker.ping", payload={"a": 1}, nodeid=2, flags=0).get()["a"] == 1


def test_jobs_as_tools_write_them(handle, tmp_path):
    raw = flux.job.JobspecV1(
        [{"type": "slot", "label": "task", "count": 1, "with": [{"type": "core", "count": 1}]}],
        [{"command": ["sleep", "0"], "slot": "task", "count": {"per_slot": 1}}],
        attributes={"system": {"duration": 0}},
        version=1,
    )
    files = flux.job.JobspecV1.from_command(["sh", "-c", "cat; echo $N; pwd >&2"], gpus_per_task=0)
    files.environment, files.cwd = {"N": 7, "PATH": os.defpath}, tmp_path
    files.stdin, files.stdout, files.stderr = tmp_path / "in", str(tmp_path / "out"), "err"
    files.setattr_shell_option("cpu-affinity", "off")
    (tmp_path / "in").write_text("6\n")
    for jobspec in (raw, raw.dumps(), files):
        assert flux.job.wait(handle, flux.job.submit(handle, jobspec, waitable=True)).success
    assert [(tmp_path / name).read_text() for name in ("out", "err")] == ["6\n7\n", f"{tmp_path}\n"]


def test_listing(handle):
    jobid = flux.job.submit(handle, TRUE)
    event = pickle.loads(pickle.dumps(flux.job.event_wait(handle, jobid, "clean")))
    assert isinstance(event, dict) and (event.name, event.context) == ("clean", {})
    assert jobid in [job["id"] for job in flux.job.job_list(handle).get_jobs()]
    assert flux.job.job_list_id(handle, jobid).get_jobinfo().status == "COMPLETED"
    (info,) = flux.job.JobList(handle, ids=[jobid]).jobs()
    assert isinstance(info, flux.job.JobInfo) and info.t_inactive == event.timestamp
    assert flux.job.get_job(handle, jobid)["name"] == "true"
    assert flux.job.get_job(handle, 12345) is None
    assert "eventlog" in flux.job.job_kvs(handle, jobid)


def test_executor(instance):
    options = {"threads": 2, "poll_interval": 0.1, "handle_args": (instance.uri(),)}
    with flux.job.FluxExecutor(**options, handle_kwargs={"flags": 0}) as executor:
        future = executor.submit(jobspec=TRUE, urgency=17, waitable=True)
        future.mine = 1
    assert isinstance(future, concurrent.futures.Future) and future.result() == 0
    assert flux.job.wait(instance.connect()).jobid == future.jobid()
    assert {"submit", "start", "finish", "clean", "exception"} <= executor.EVENTS


def test_kvs_inside_a_job_is_the_jobs_own(handle):
    code = """if True:
        import flux, flux.kvs
        h = flux.Flux()
        flux.kvs.put(h, "answer", {"n": 42})
        flux.kvs.commit(h)
        assert flux.kvs.exists(h, "answer") and flux.kvs.KVSDir(h)["answer"] == {"n": 42}
    """
    jobid = flux.job.submit(handle, flux.job.JobspecV1.from_command([sys.executable, "-c", code]))
    assert flux.job.job_output(handle, jobid).stderr == ""
    assert flux.kvs.get(handle, f"{jobid.kvs}.guest.answer") == {"n": 42}
    with pytest.raises(OSError) as caught:
        flux.kvs.get(handle, "answer")
    assert caught.value.errno == errno.ENOENT


def test_resources(handle):
    jobid = flux.job.submit(handle, flux.job.JobspecV1.from_command(["sleep", "600"]))
    flux.job.event_wait(handle, jobid, "start")
    listing = flux.resource.resource_list(handle).get()
    flux.job.cancel(handle, jobid)
    assert (listing.allocated.ncores, listing.down.ncores, listing.all.nnodes) == (1, 0, 4)
    assert listing.free.ncores + 1 == listing.up.ncores == listing.all.ncores


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        (flux.Flux, "url flags"),
        (flux.Flux.rpc, "self topic payload nodeid flags"),
        (flux.job.submit, "flux_handle jobspec urgency waitable debug pre_signed"),
        (flux.job.cancel, "flux_handle jobid reason"),
        (flux.job.event_wait, "flux_handle jobid name eventlog raiseJobException"),
        (flux.job.JournalConsumer, "flux_handle full since include_sentinel"),
        (
            flux.job.JobspecV1.from_command,
            "command num_tasks cores_per_task gpus_per_task num_nodes",
        ),
        (flux.job.JobspecV1.from_batch_command, "script jobname args num_slots cores_per_slot"),
    ],
)
def test_arguments_have_the_names_and_order_that_callers_use(function, parameters):
    wanted = parameters.split()
    assert list(inspect.signature(function).parameters)[: len(wanted)] == wanted
