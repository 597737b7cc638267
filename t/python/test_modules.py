"""Modules come and go while the instance runs."""

import errno
import os
import signal
import subprocess
import textwrap

import psutil
import pytest
from waiting import assert_ends

import flux.job
import flux.kvs
from flux.constants import FLUX_RPC_STREAMING
from flux_broker.loading.loader import catalogue

TRUE = flux.job.JobspecV1.from_command(["true"])


def load(handle, name, **more):
    handle.rpc("module.load", {"name": name, **more}).get()


def remove(handle, name, **more):
    handle.rpc("module.remove", {"name": name, **more}).get()


def listed(handle):
    return {module["name"]: module for module in handle.rpc("module.list").get()["mods"]}


def errno_of(future):
    with pytest.raises(OSError) as caught:
        future.wait_for(60).get()
    return caught.value.errno


@pytest.mark.parametrize("name", [m.name for m in catalogue() if m.ranks != "served-leader"])
def test_each_built_in_module_is_removed_and_loaded_and_no_job_is_lost(handle, name):
    held = flux.job.submit(handle, TRUE, urgency=0)
    remove(handle, name)
    assert name not in listed(handle)
    assert errno_of(handle.rpc(f"{name}.ping")) == errno.ENOSYS
    load(handle, name)
    handle.rpc("job-manager.urgency", {"id": int(held), "urgency": 16}).get()
    wide = flux.job.submit(handle, flux.job.JobspecV1.from_command(["true"], 4, num_nodes=4))
    for jobid in (held, wide):
        assert flux.job.result_async(handle, jobid).wait_for(60).get_info().result == "COMPLETED"


@pytest.mark.parametrize("rank", [0, 3])
def test_removal_fails_the_requests_that_wait(instance, handle, rank):
    with instance.connect(rank) as client:
        held = flux.job.submit(client, TRUE, urgency=0, waitable=True)
        waiting = {
            "job-manager": flux.job.wait_async(client, held),
            "kvs": flux.kvs.kvs_watch_async(client, "never", waitcreate=True),
        }
        client.rpc("kvs.ping").get()
        for name, future in waiting.items():
            remove(handle, name)
            assert errno_of(future) == errno.ENOSYS
            load(handle, name)
        flux.job.cancel(client, held)


SERVICE = """
    import errno, os, time
    from flux.brokermod import BrokerModule, event_handler, request_handler

    class Service(BrokerModule):
        heard = ()

        @request_handler("fault")
        def fault(self, message):
            return 1 / 0

        @request_handler("refuse")
        def refuse(self, message):
            raise OSError(errno.EACCES, "not for you")

        @request_handler("count")
        def count(self, message):
            for number in range(100):
                self.handle.respond(message, {"number": number})
            self.handle.respond_error(message, errno.ENODATA)

        @request_handler("never")
        def never(self, message):
            pass

        @request_handler("stall")
        def stall(self, message):
            self.handle.respond(message)
            time.sleep(600)

        @request_handler("give-up")
        def give_up(self, message):
            self.stop_error()

        @event_handler("news", prefix=False)
        def news(self, message):
            self.handle.event_send("heard", message.payload)
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "service.py").write_text(textwrap.dedent(SERVICE))
    return str(tmp_path / "service.py")


def pid_of(handle):
    return handle.rpc("service.stats-get").get()["pid"]


def test_a_module_serves_all_ranks_and_outlives_its_handlers_faults(instance, handle, path):
    load(handle, "service", path=path)
    assert pid_of(handle) != instance.broker_pid(0)
    with instance.connect(3) as client:
        with pytest.raises(OSError, match="ZeroDivisionError"):
            client.rpc("service.fault").get()
        with pytest.raises(PermissionError, match="not for you"):
            client.rpc("service.refuse").get()
        assert errno_of(client.rpc("service.other")) == errno.ENOSYS
        numbers = client.rpc("service.count", flags=FLUX_RPC_STREAMING)._stream()
        assert [item["number"] for item in numbers] == list(range(100))
        client.event_subscribe("heard")
        client.event_send("news", {"a": 1})
        assert client.event_recv().payload == {"a": 1}
        unanswered = client.rpc("service.never")
        pid_of(client)
        assert listed(handle)["service"]["owed"] == 1
        remove(handle, "service")
        assert errno_of(unanswered) == errno.ENOSYS


@pytest.mark.parametrize("cancel", [True, False])
def test_a_stalled_module_holds_up_no_job_and_can_be_removed(handle, path, cancel):
    load(handle, "service", path=path)
    pid = pid_of(handle)
    handle.rpc("service.stall").get()
    assert flux.job.result(handle, flux.job.submit(handle, TRUE)).result == "COMPLETED"
    remove(handle, "service", cancel=cancel)
    assert not psutil.pid_exists(pid)


@pytest.mark.parametrize("ending", ["its process died", "the module stopped with an error"])
def test_a_module_that_ends_fails_its_requests_and_is_logged(instance, handle, path, ending):
    load(handle, "service", path=path)
    log = handle.rpc("log.dmesg", {"follow": True, "new": True}, flags=FLUX_RPC_STREAMING)
    unanswered = handle.rpc("service.never")
    if ending == "its process died":
        os.kill(pid_of(handle), signal.SIGKILL)
    else:
        handle.rpc("service.give-up")
    assert errno_of(unanswered) == errno.ENOSYS
    assert any(f"module runtime failure: {ending}" in str(response) for response in log._stream())
    assert "service" not in listed(handle)


def test_a_module_that_never_starts_can_be_removed(handle, tmp_path):
    (tmp_path / "slow.py").write_text(
        "import time\ndef mod_main(h):\n    h.event_send('slow')\n    time.sleep(600)\n"
    )
    handle.event_subscribe("slow")
    loading = handle.rpc("module.load", {"name": "slow", "path": str(tmp_path / "slow.py")})
    handle.event_recv()
    assert listed(handle)["slow"]["state"] == "I"
    remove(handle, "slow", cancel=True)
    with pytest.raises(OSError, match="removed before it had started"):
        loading.get()


def test_a_module_finishes_its_work_at_shutdown(tmp_path):
    (tmp_path / "last.py").write_text(
        "import flux.kvs\ndef mod_main(h):\n    h.reactor_run()\n"
        "    print('saw version', flux.kvs.get_version(h))\n"
    )
    command = ["flux", "start", "flux", "module", "load", "./last.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0
    assert result.stderr.startswith("saw version")


def test_a_module_ends_when_its_broker_is_killed(start, path):
    instance = start()
    with instance.connect() as handle:
        load(handle, "service", path=path)
        module = psutil.Process(pid_of(handle))
    os.kill(instance.broker_pid(0), signal.SIGKILL)
    assert_ends(module)
