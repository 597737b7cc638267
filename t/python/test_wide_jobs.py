"""What all of a job's nodes get a copy of must not be more than a link can hold."""

import os
import signal
import sys

import pytest

import flux.job

PUT_AND_GET = """
import os, sys
pmi = open(int(os.environ["PMI_FD"]), "r+b", buffering=0)
def ask(line):
    pmi.write(line.encode() + b"\\n")
    return pmi.read(4096).decode()
me, count = int(os.environ["PMI_RANK"]), int(sys.argv[1])
for turn in range(2):
    for n in range(count):
        ask(f"cmd=put key={turn}-{me}-{n} value={n:01000}")
    assert "rc=0" in ask("cmd=barrier_in")
    print(int(ask(f"cmd=get key={turn}-{1 - me}-{count - 1}").partition("value=")[2]))
"""
PUMP_TO_64 = """
import flux
from flux_cmd.instance.stdin import StdinPump
handle = flux.Flux()
def send(data, end):
    print(len(data))
    if end:
        handle.reactor_stop()
    return [handle.rpc("kvs.version") for _ in range(64)]
StdinPump(handle, send)
keeps_it_running = handle.timer_watcher_create(600, print).start()
handle.reactor_run()
"""


@pytest.fixture
def chain(start):
    return start("-s3", "-Stbon.topo=kary:1")


def test_much_input_for_a_paused_broker_does_not_get_it_lost(chain):
    jobid = flux.job.JobID(chain.flux("submit", "-N3", "--wait-event=start", "wc", "-c"))
    piece = {"id": int(jobid), "data": bytes(1 << 20)}
    paused = chain.broker_pid(1)
    with chain.connect() as handle:
        os.kill(paused, signal.SIGSTOP)
        try:
            sent = [handle.rpc("job-exec.input", piece) for _ in range(40)]
            handle.rpc("job-exec.pids", {"id": int(jobid)}).get()
        finally:
            os.kill(paused, signal.SIGCONT)
        for request in sent:
            request.get()
    assert chain.flux("job", "attach", jobid).split() == [str(40 << 20)] * 3


def test_the_chunks_of_flux_exec_shrink_with_the_number_of_ranks(instance, tmp_path):
    (tmp_path / "input").write_bytes(bytes(1 << 20))
    with (tmp_path / "input").open() as file:
        sizes = instance.flux("python", "-c", PUMP_TO_64, stdin=file).split()
    assert sum(map(int, sizes)) == 1 << 20 and max(map(int, sizes)) == (1 << 20) // 64


def test_a_large_pmi_exchange_arrives_and_one_past_the_limit_is_refused(chain):
    command = "flux", "run", "-N2", sys.executable, "-c", PUT_AND_GET
    assert chain.run(*command, "1100").stdout.split() == ["1099"] * 4
    refused = chain.run(*command, "8500")
    assert refused.returncode == 1 and "limit of 16 MiB for a PMI barrier" in refused.stderr
