"""Whatever a program waits for, a dead broker or Ctrl-C ends the wait."""

import asyncio
import concurrent.futures
import gc
import itertools
import os
import queue
import random
import signal
import sys
import threading
import time

import pytest

import flux.aio
import flux.job
import flux.kvs

TRUE = flux.job.JobspecV1.from_command(["true"])

WAITS = {
    "wait": "flux.job.wait(h, held)",
    "result": "flux.job.result(h, held)",
    "event_wait": "flux.job.event_wait(h, held, 'start')",
    "job_output": "flux.job.job_output(h, held)",
    "event_recv": "h.event_recv()",
    "journal": "flux.job.JournalConsumer(h, full=False).start().poll()",
    "kvs": "next(flux.kvs.watch(h, 'never', from_version=flux.kvs.get_version(h)))",
    "reactor": "h.timer_watcher_create(600, print).start() and h.reactor_run()",
}


def test_every_wait_raises_when_the_broker_dies(start):
    instance = start()
    ready = threading.Barrier(len(WAITS) + 1)

    def wait(code):
        with instance.connect() as h:
            held = flux.job.submit(h, TRUE, urgency=0, waitable=True)
            ready.wait()
            eval(code, {"flux": flux, "h": h, "held": held})

    executor = flux.job.FluxExecutor(threads=2, handle_args=[instance.uri()])
    jobs = [executor.submit(TRUE, urgency=0) for _ in range(20)]
    # The events of a job that came later would end the wait on the journal.
    jobids = [job.jobid() for job in jobs]
    jobs.append(executor.attach(jobids[-1]))
    with concurrent.futures.ThreadPoolExecutor(len(WAITS)) as threads:
        waits = [threads.submit(wait, code) for code in WAITS.values()]
        ready.wait()
        broker = instance.broker_pid(0)
        os.kill(broker, signal.SIGSTOP)
        jobs += [executor.submit(TRUE) for _ in range(2000)]
        os.kill(broker, signal.SIGKILL)
        for future in waits + jobs:
            assert isinstance(future.exception(60), ConnectionResetError)
    with pytest.raises(concurrent.futures.BrokenExecutor):
        executor.submit(TRUE)
    executor.shutdown()


def test_every_await_raises_when_the_broker_dies(start):
    instance = start()

    async def drain(items):
        async for _ in items:
            pass

    async def main():
        handle = await flux.aio.connect(instance.uri())
        held = await handle.submit(TRUE, urgency=0)
        streams = [handle.events(held), handle.output(held), handle.kvs_watch("never")]
        streams += [handle.journal(), await handle.subscribe("never")]
        waits = asyncio.gather(handle.result(held), *map(drain, streams), return_exceptions=True)
        os.kill(int(await handle.attr_get("broker.pid")), signal.SIGKILL)
        assert {type(outcome) for outcome in await waits} == {ConnectionResetError}
        with pytest.raises(ConnectionResetError):
            await handle.submit(TRUE)

    asyncio.run(main())


@pytest.fixture
def ctrl_c():
    """``ctrl_c(seconds)`` has a real SIGINT sent to this process."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    main = threading.main_thread().ident
    # Python drops an interrupt that lands in a finalizer, so none of ours may run meanwhile.
    gc.disable()
    # One thread serves them all: an interrupt inside Thread.start can upset the locks there.
    delays = queue.SimpleQueue()

    def keyboard():
        for seconds in iter(delays.get, None):
            time.sleep(seconds)
            signal.pthread_kill(main, signal.SIGINT)

    thread = threading.Thread(target=keyboard)
    thread.start()
    yield delays.put
    delays.put(None)
    thread.join()
    gc.enable()
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("name", WAITS)
def test_ctrl_c_interrupts_a_wait_and_the_handle_still_works(handle, ctrl_c, name):
    held = flux.job.submit(handle, TRUE, urgency=0, waitable=True)
    with pytest.raises(KeyboardInterrupt):
        ctrl_c(0.05)
        eval(WAITS[name], {"flux": flux, "h": handle, "held": held})
    flux.job.cancel(handle, held)
    assert flux.job.result(handle, held).result == "CANCELED"


def test_an_interrupted_wait_leaves_the_result_for_the_next(handle, ctrl_c):
    held = flux.job.submit(handle, TRUE, urgency=0, waitable=True)
    with pytest.raises(KeyboardInterrupt):
        ctrl_c(0.05)
        flux.job.wait(handle, held)
    flux.job.cancel(handle, held)
    assert flux.job.wait(handle, held).jobid == held


def test_a_cancelled_wait_leaves_the_result_for_the_next(instance):
    async def main():
        async with flux.aio.connect(instance.uri()) as handle:
            for urgency in (16, 0):  # The result is on its way when it is cancelled, or is not.
                jobid = await handle.submit(TRUE, urgency, waitable=True)
                if urgency:
                    await handle.result(jobid)
                waiting = asyncio.create_task(handle.wait(jobid))
                await asyncio.sleep(0)
                waiting.cancel()
                with pytest.raises(asyncio.CancelledError):
                    await waiting
                if not urgency:
                    await handle.cancel(jobid)
                assert (await handle.wait(jobid)).jobid == jobid

    asyncio.run(main())


def test_ctrl_c_interrupts_a_write_to_a_stopped_broker(instance, handle, ctrl_c):
    broker = instance.broker_pid(0)
    os.kill(broker, signal.SIGSTOP)
    try:
        with pytest.raises(KeyboardInterrupt):
            ctrl_c(0.1)
            handle.rpc("broker.ping", {"pad": "x" * (8 << 20)})
    finally:
        os.kill(broker, signal.SIGCONT)
    assert handle.get_rank() == 0


def test_ctrl_c_at_any_moment_loses_no_response(handle, ctrl_c):
    rng, futures = random.Random(1), []
    for _ in range(100):
        with pytest.raises(KeyboardInterrupt):
            ctrl_c(rng.random() / 200)
            while True:
                futures += [handle.rpc("broker.ping", {"pad": "x" * 3000}) for _ in range(10)]
                futures[-1].get()
    assert all(future.wait_for(60).get()["rank"] == 0 for future in futures)


def test_ctrl_c_at_any_line_of_the_reactor_loses_no_callback(handle):
    """A tracer stands in for the keyboard: it calls the SIGINT handler before the nth line."""
    handle.event_subscribe("interrupted")
    called, lines_left = [], 0

    def trace(frame, event, _):
        nonlocal lines_left
        if not frame.f_globals["__name__"].startswith("flux."):
            return None
        if event == "line" and (lines_left := lines_left - 1) == 0:
            signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)
        return trace

    def on_event(_, watcher, *__):
        called.append("event")
        watcher.stop()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    for line in itertools.count(1):
        called.clear()
        handle.timer_watcher_create(0, lambda *_: called.append("timer")).start()
        handle.msg_watcher_create(on_event, topic_glob="interrupted").start()
        handle.event_send("interrupted")
        handle.rpc("broker.ping").then(lambda _: called.append("future"))
        lines_left, interrupted = line, False
        sys.settrace(trace)
        try:
            handle.reactor_run()
        except KeyboardInterrupt:
            interrupted = True
        finally:
            sys.settrace(None)
        assert interrupted == (lines_left <= 0)
        with handle.timer_watcher_create(20, lambda *_: handle.reactor_stop()).unref():
            handle.reactor_run()
        assert sorted(called) == ["event", "future", "timer"], line
        if not interrupted:
            break
    signal.signal(signal.SIGINT, previous)
    assert line > 100


def test_ctrl_c_interrupts_a_callback(handle, ctrl_c):
    handle.rpc("broker.ping").then(lambda _: ctrl_c(0.01) or threading.Event().wait())
    with pytest.raises(KeyboardInterrupt):
        handle.reactor_run()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(
    "wait", ["with executor: future.result()", "with executor: pass", "future.result()"]
)
def test_one_ctrl_c_ends_a_program_that_has_an_executor(instance, wait):
    program = f"""if True:
        import os, signal, threading, flux.job
        signal.signal(signal.SIGINT, signal.default_int_handler)
        executor = flux.job.FluxExecutor()
        future = executor.submit(flux.job.JobspecV1.from_command(["true"]), urgency=0)
        future.jobid()
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        {wait}
    """
    result = instance.run(sys.executable, "-c", program)
    assert result.returncode == -signal.SIGINT, result.stderr


def test_threads_with_a_handle_each(instance):
    def work(rank):
        with instance.connect(rank % 4) as handle:
            jobids = [flux.job.submit(handle, TRUE) for _ in range(10)]
            return [flux.job.result(handle, jobid).result for jobid in jobids]

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        assert list(threads.map(work, range(8))) == [["COMPLETED"] * 10] * 8
