"""Calls when workers, brokers, nodes and the caller die, and the life of a ``flux.Instance``."""

import concurrent.futures
import ctypes
import os
import random
import signal
import subprocess
import sys
import time

import psutil
import pytest
from instance import TIMEOUT
from waiting import assert_ends, until

import flux
import flux.job
from flux.functions import TimeLimitExceeded, WorkerDied, WorkerStartError


def nodes(hosts, cores="0"):
    return {"resource": {"noverify": True, "config": [{"hosts": hosts, "cores": cores}]}}


@pytest.fixture(scope="module")
def executor():
    with (
        flux.Instance(config=nodes("n0", "0-1")) as instance,
        flux.FunctionExecutor(uri=instance.uri, retries=1, idle_timeout=None) as executor,
    ):
        yield executor


def test_a_call_that_kills_its_worker_fails_alone_and_says_how(executor):
    futures = [executor.submit(lambda n: n == 500 and ctypes.string_at(0), n) for n in range(999)]
    with pytest.raises(WorkerDied, match=r"(?s)each of 2 attempts.*signal 11.*in string_at"):
        futures.pop(500).result()
    assert not any(future.result() for future in futures)
    with pytest.raises(WorkerDied, match=r"its attempt.*exited with code 3"):
        executor.submit_call(os._exit, [3], retries=0).result()


def test_a_running_call_is_cancelled_or_timed_out(executor):
    future = executor.submit(time.sleep, 1000)
    (pid,) = until(lambda: [w.pid for w in executor.status().workers if w.function == "sleep"])
    worker = psutil.Process(pid)
    assert future.cancel(force=True) and concurrent.futures.wait([future], 0).done
    assert_ends(worker)
    with pytest.raises(TimeLimitExceeded, match=r"0\.1 seconds"):
        executor.submit_call(time.sleep, [1000], time_limit=0.1).result()


@pytest.mark.parametrize("library", [ctypes.CDLL, ctypes.PyDLL], ids=["lock free", "lock held"])
def test_no_short_call_waits_behind_a_long_one(executor, library):
    def work(number):
        return number == 700 and library(None).sleep(1000)

    futures = [executor.submit(work, number) for number in range(1500)]
    long = futures.pop(700)
    try:
        assert not concurrent.futures.wait(futures, TIMEOUT).not_done
    finally:
        assert long.cancel(force=True)


def test_a_map_survives_killed_workers_and_a_killed_broker():
    chance, results = random.Random(1), []
    with (
        flux.Instance(3, nodes("n[0-2]")) as instance,
        flux.FunctionExecutor(uri=instance.uri, retries=9) as executor,
    ):
        with instance.handle(2) as handle:
            assert handle.attr_get("hostname") == "n2"
            broker = int(handle.attr_get("broker.pid"))
        gate, killed = concurrent.futures.Future(), set()
        warming = [executor.submit(time.sleep, 1000) for _ in range(3)]
        until(lambda: all(future.running() for future in warming))
        mapped = executor.map(lambda n, _: time.sleep(0.002) or n, range(1200), [gate] * 1200)
        gate.set_result(None)
        warming.pop().cancel(force=True)
        for result in mapped:
            results.append(result)
            if result == 100:
                os.kill(broker, signal.SIGKILL)
                for future in warming:
                    future.cancel(force=True)
            if result in (50, 400, 700):
                for worker in chance.sample(workers := executor.status().workers, bool(workers)):
                    killed.add(worker.pid)
                    subprocess.run(["sh", "-c", f"kill -9 {worker.pid}"], capture_output=True)
    assert results == list(range(1200)) and killed


def test_calls_follow_nodes_that_come_and_go(tmp_path):
    def command(*words):
        return subprocess.run(["flux", *words], check=True, timeout=TIMEOUT, capture_output=True)

    def wait_for_release(number):
        while not os.path.exists(release):
            time.sleep(0.01)
        return number

    directory, release, joined = tmp_path / "campaign", str(tmp_path / "release"), []
    command("serve", "-Stbon.interface-hint=lo", directory)
    try:
        executor = flux.FunctionExecutor(1, uri=f"dir:{directory}")
        futures = [executor.submit(wait_for_release, number) for number in range(20)]
        until(lambda: "flux job why" in str(executor.status()))
        joined.append(subprocess.Popen(["flux", "join", directory]))
        (first,) = until(lambda: executor.status().workers)
        joined[0].terminate()
        assert joined[0].wait(TIMEOUT) == 0
        until(lambda: not executor.status().workers)
        open(release, "w").close()
        joined.append(subprocess.Popen(["flux", "join", directory]))
        assert [future.result(TIMEOUT) for future in futures] == list(range(20))
        assert executor.status().workers[0].jobid != first.jobid
        never = executor.submit(abs, concurrent.futures.Future())
    finally:
        command("shutdown", f"dir:{directory}")
        for node in joined:
            node.wait(TIMEOUT)
    assert isinstance(never.exception(TIMEOUT), concurrent.futures.BrokenExecutor)
    with pytest.raises(concurrent.futures.BrokenExecutor):
        executor.submit(int)


def test_workers_whose_time_ends_in_the_initializer_fail_the_calls():
    config = {"policy": {"jobspec": {"defaults": {"system": {"duration": "0.2s"}}}}}
    with flux.Instance(config=config) as instance:
        executor = flux.FunctionExecutor(1, uri=instance.uri, initializer=signal.pause)
        with pytest.raises(WorkerStartError, match="timeout"):
            executor.submit(int).result(TIMEOUT)
        executor.shutdown()


CALLER = """
import flux, time
with flux.FunctionExecutor(1) as executor:
    executor.submit(lambda: print("running") or time.sleep(1000)).result()
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_calls_and_a_private_instance_end_with_their_program(number):
    environment = {name: value for name, value in os.environ.items() if name != "FLUX_URI"}
    with subprocess.Popen(
        [sys.executable, "-c", CALLER], stdout=subprocess.PIPE, env=environment
    ) as caller:
        assert caller.stdout.readline() == b"running\n"
        family = psutil.Process(caller.pid).children(recursive=True)
        caller.send_signal(number)
        assert caller.wait(TIMEOUT) == -number
    assert len(family) > 2
    assert_ends(*family)


DEAF_CALLER = """
import ctypes, flux, os, signal, sys
executor = flux.FunctionExecutor(1, uri=sys.argv[1])
print(executor.submit(os.getpid).result(), flush=True)
input()

def deafen(caller):
    libc = ctypes.PyDLL(None)
    libc.kill(caller, signal.SIGINT)
    libc.sleep(1000)

sys.setswitchinterval(100)
executor.submit(sys.setswitchinterval, 100).result()
executor.submit(deafen, os.getpid())
executor.shutdown()
"""


def test_ctrl_c_in_a_shutdown_kills_a_worker_that_holds_the_global_lock():
    with flux.Instance() as instance:
        command = [sys.executable, "-c", DEAF_CALLER, instance.uri]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as caller:
            worker = psutil.Process(int(caller.stdout.readline()))
            caller.communicate(b"\n", TIMEOUT)
        assert caller.returncode == -signal.SIGINT
        assert_ends(worker)


def test_an_instance_keeps_its_jobs_in_a_state_directory(tmp_path):
    with flux.Instance(statedir=tmp_path) as instance, instance.handle() as handle:
        jobid = flux.job.submit(handle, flux.job.JobspecV1.from_command(["echo", "kept"]))
        flux.job.result(handle, jobid)
    with flux.Instance(statedir=tmp_path) as instance, instance.handle() as handle:
        assert flux.job.job_output(handle, jobid).stdout == "kept\n"


def test_an_instance_that_cannot_start_says_why():
    with pytest.raises(OSError, match=r"the size is 3, but resource\.config names 2 hosts"):
        flux.Instance(3, nodes("n[0-1]"))
