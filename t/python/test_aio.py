import asyncio
import os
import signal

import pytest

import flux.aio
from flux.job import JobspecV1


def shell(script):
    return JobspecV1.from_command(["sh", "-c", script])


@pytest.fixture
def run(instance):
    """Runs ``main(handle)``, with a handle on the deepest rank."""

    async def connected(main):
        async with flux.aio.connect(instance.uri(3)) as handle:
            return await main(handle)

    return lambda main: asyncio.run(connected(main))


def test_many_tasks_share_a_handle_and_fail_alone(run):
    async def main(handle):
        jobs = [handle.run(shell(f"exit {code}")) for code in range(50)] + [handle.run("{}")]
        *results, refusal = await asyncio.gather(*jobs, return_exceptions=True)
        assert [result.returncode for result in results] == list(range(50))
        assert isinstance(refusal, OSError)
        assert len(await handle.jobs()) >= 50

    run(main)


def test_events_output_and_journal(run):
    async def main(handle):
        journal = handle.journal()
        jobid = await handle.submit(shell("seq 3000"), waitable=True)
        lines = [line async for line in handle.output(jobid)]
        assert lines == [("stdout", str(number)) for number in range(1, 3001)]
        events = [event async for event in handle.events(jobid)]
        assert (events[0].name, events[-1].name) == ("submit", "clean")
        async for event in journal:
            if event.jobid == jobid:
                assert event == events.pop(0)
                if not events:
                    break
        assert (await handle.wait()).jobid == jobid

    run(main)


def test_a_canceled_wait_leaves_the_job_and_frees_its_claim(run):
    async def main(handle):
        jobid = await handle.submit(shell("true"), urgency=0, waitable=True)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(handle.wait(jobid), 0.05)
        waiting = asyncio.ensure_future(handle.wait(jobid))
        await handle.cancel(jobid, "enough")
        assert b"enough" in (await waiting).errstr

    run(main)


def test_kvs(run):
    async def main(handle):
        versions = [await handle.kvs_put({"a.b": number}) for number in range(40)]
        assert await handle.kvs_get("a.b") == 39
        await handle.kvs_put({"large": "x" * (3 << 20)})
        assert len(await handle.kvs_get("large")) == 3 << 20
        with pytest.raises(FileNotFoundError):
            await handle.kvs_get("absent")
        changes = handle.kvs_watch("a.b", from_version=versions[9])
        versions.append(await handle.kvs_put({"a.b": 40}))
        seen = [await anext(changes) for _ in range(31)]
        assert [(c.value, c.version) for c in seen] == list(enumerate(versions))[10:]

    run(main)


def test_subscriptions(run):
    async def main(handle):
        with await handle.subscribe("a.") as some, await handle.subscribe("a.x") as fewer:
            for topic in ("a.y", "b.x", "a.x"):
                await handle.publish(topic, {"n": 1})
            assert [(await anext(some)).topic for _ in range(2)] == ["a.y", "a.x"]
            assert (await anext(fewer)).payload == {"n": 1}
        assert [event async for event in some] == []

    run(main)


def test_the_loop_runs_on_while_the_broker_takes_nothing(instance, run):
    broker = instance.broker_pid(3)

    async def main(handle):
        os.kill(broker, signal.SIGSTOP)
        try:
            pings = asyncio.gather(*(handle.rpc("broker.ping", {"x": "x" * 2**20}) for _ in "abcd"))
            assert (await asyncio.wait([pings], timeout=0.05))[1]
        finally:
            os.kill(broker, signal.SIGCONT)
        assert [len(reply["x"]) for reply in await pings] == [2**20] * 4

    run(main)


def test_closing_ends_what_waits(run):
    async def main(handle):
        waiting = asyncio.ensure_future(anext(handle.kvs_watch("never")))
        await handle.attr_get("rank")
        handle.close()
        with pytest.raises(OSError, match="closed"):
            await waiting

    run(main)
