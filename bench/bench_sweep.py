"""Large sweeps from the command line, the cost of the progress bar, and nested instances."""

import os
import statistics
import subprocess
import tempfile
import time

from harness import inside, is_inside, median_seconds, report, seconds

MOST_JOBS = 100_000
SECONDS_PER_SWEEP = 30
RUNS = 3
SIMULATED = ("--quiet", "--setattr=exec.test.run_duration=0.001s")


def sweep(name, count, *command):
    began = time.monotonic()
    process = subprocess.Popen(["flux", *command], stdin=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{name} failed")
    report(f"{count:,} simulated jobs by {name}", count / (time.monotonic() - began), "jobs/s")
    report("  the command's processor time", usage.ru_utime + usage.ru_stime, "s")
    report("  the command's peak memory", usage.ru_maxrss / 1024, "MiB")


def sweeps():
    # A slower Flux gets fewer jobs, or the benchmark would take an hour.
    rate = 1000 / seconds("flux", "submit", "--cc=1-1000", "--wait", *SIMULATED, "true")
    count = MOST_JOBS if rate > 1000 else int(rate * SECONDS_PER_SWEEP)
    sweep("--cc", count, "submit", f"--cc=1-{count}", "--wait", *SIMULATED, "echo", "{cc}")
    with tempfile.NamedTemporaryFile("w") as inputs:
        print(*range(count), sep="\n", file=inputs, flush=True)
        command = ("bulksubmit", "--wait", *SIMULATED, "echo", "{}", "::::", inputs.name)
        sweep("bulksubmit", count, *command)
    return count


def progress(count):
    def on_a_terminal(option):
        line = f"flux submit --cc=1-{count} --wait {option} /bin/true"
        return seconds("script", "-qec", line, os.devnull)

    ratios = [on_a_terminal("--progress") / on_a_terminal("") for _ in range(RUNS)]
    report(f"time of {count:,} jobs with --progress, to without", statistics.median(ratios), "")


def nesting():
    report("flux alloc -N4 true", median_seconds(RUNS, "flux", "alloc", "-N4", "true"), "s")


if is_inside():
    nesting()
    progress(sweeps() // 20)
else:
    inside(__file__, "-s4")
