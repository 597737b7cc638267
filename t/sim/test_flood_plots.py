"""Stories in which many nodes write at once, and a broker on the way is paused."""

import asyncio

import pytest
from simulator.allocation import Shape
from simulator.scenario import Scenario
from simulator.tasks import Script
from simulator.users import Job

from flux_broker.overlay.link import WINDOW
from flux_common.protocol.launcher import ORDERS, REPORTS, Relay, Write
from flux_common.protocol.wire import MAX_BACKLOG, frame, loads
from flux_launcher.launcher import Launcher

TREE = Shape(size=127, fanout=2, cores=1)
PIECE = bytes(64 << 10)


def play(story):
    async def whole(scenario):
        await scenario.boot(TREE)
        await story(scenario)
        await scenario.conclude()

    Scenario(0).run(whole)


async def start_job(scenario, name, nodes):
    job = scenario.users.add(Job(name, Script(50), nodes))
    await scenario.users.submit(job, scenario.connect(0))
    await scenario.until(lambda: len(job.script.starts) == nodes, "the job starts")


def links(scenario):
    for process in scenario.allocation.processes.values():
        yield from process.broker.overlay._links()


def note_writes(monkeypatch):
    """For each source rank, the first byte of every ``Write`` that comes to a launcher."""
    written, obey = {}, Launcher.obey

    def spy(launcher, orders):
        for order in map(ORDERS.unpack, loads(orders)):
            if isinstance(order, Write):
                written.setdefault(order.source_rank, []).append(order.data[0])
        obey(launcher, orders)

    monkeypatch.setattr(Launcher, "obey", spy)
    return written


async def pause(scenario, rank, write):
    """Call ``write`` while a broker is paused. Returns the largest backlog of any link."""
    loop = scenario.allocation.processes[rank].loop
    loop.pause()
    write()
    await asyncio.sleep(TREE.timeout / 3)
    largest = max(link.backlog for link in links(scenario))
    assert max(link._sequence.held_bytes for link in links(scenario)) < 2 * WINDOW
    loop.resume()
    return largest


@pytest.mark.parametrize(("first_node", "paused"), [(1, 0), (1, 1), (3, 3)], ids=str)
def test_many_nodes_write_one_file_through_a_paused_broker(monkeypatch, first_node, paused):
    written = note_writes(monkeypatch)

    async def story(scenario):
        if first_node:
            await start_job(scenario, "before", first_node)
        await start_job(scenario, "wide", TREE.size - first_node)
        # All of their output passes through one child of rank 0.
        writers = scenario.allocation.topology.descendants(2)
        count = 5 * MAX_BACKLOG // 4 // len(writers) // len(PIECE) + 1

        def write():
            for rank in writers:
                (launcher,) = scenario.allocation.processes[rank].machine.launchers
                (serial,) = launcher.logic.launches
                # These go round the launch's window, which would keep the links from filling.
                for number in range(count):
                    relay = Relay(serial, "stdout", bytes([number]) + PIECE)
                    launcher._report(frame([REPORTS.pack(relay)]))

        assert await pause(scenario, paused, write) < MAX_BACKLOG / 2
        await asyncio.sleep(10)
        assert written == {rank: list(range(count)) for rank in writers}

    play(story)


def test_large_orders_for_many_nodes_wait_for_a_paused_broker_between(monkeypatch):
    written = note_writes(monkeypatch)

    async def story(scenario):
        await start_job(scenario, "wide", TREE.size)
        leader = scenario.allocation.processes[0]
        channels = leader.broker.loader._loaded["job-exec"].module._coordinator._channels
        below = scenario.allocation.topology.descendants(1)

        def write():
            for rank in below:
                for number in range(20):
                    order = Write(0, rank, "stdout", bytes([number]) + PIECE)
                    leader.loop.post(channels[rank].order, order)

        assert await pause(scenario, 1, write) < MAX_BACKLOG
        await asyncio.sleep(20)
        assert written == {rank: list(range(20)) for rank in below}

    play(story)
