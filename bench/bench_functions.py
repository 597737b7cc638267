"""Python functions on two workers: FunctionExecutor beside the standard pool and four peers.

Each runs in a network namespace of its own, with telemetry off. The peers come from the virtual
environment BENCH_PEERS, which is made outside the checkout if it is missing. BENCH_SCALE shrinks
the work, for a check that it runs. Arguments choose among the contestants.
"""

import contextlib
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import TIMEOUT, is_ours, report

WORKERS = 2
SCALE = float(os.environ.get("BENCH_SCALE", 1))
PEERS = Path(os.environ.get("BENCH_PEERS") or Path(tempfile.gettempdir(), "pureflux-bench-peers"))
PACKAGES = ["ray", "parsl", "dask[distributed]", "ipyparallel", "numpy"]
NO_TELEMETRY = {"RAY_USAGE_STATS_ENABLED": "0", "PARSL_TRACKING": "false", "DO_NOT_TRACK": "1"}
# Each rate is taken over about this long, so that a slow peer is not given a fast one's work.
SECONDS = 3 * SCALE


def future_result(future):
    return future.result()


# Each contestant yields how to submit a call, and how to wait for it.


def ours():
    import flux

    with flux.FunctionExecutor(WORKERS) as executor:
        yield executor.submit, future_result


def standard():
    from concurrent.futures import ProcessPoolExecutor

    with ProcessPoolExecutor(WORKERS) as executor:
        yield executor.submit, future_result


def with_ray():
    import functools

    import ray

    ray.init("local", num_cpus=WORKERS, include_dashboard=False, _node_ip_address="127.0.0.1")
    remote = functools.cache(lambda function: ray.remote(lambda value: function(value)))
    yield lambda function, value: remote(function).remote(value), ray.get
    ray.shutdown()


def with_parsl():
    import functools

    import parsl

    executor = parsl.HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=WORKERS)
    app = functools.cache(lambda function: parsl.python_app(lambda value: function(value)))
    with parsl.load(parsl.Config([executor], usage_tracking=0, initialize_logging=False)):
        yield lambda function, value: app(function)(value), future_result


def with_dask():
    import functools

    from distributed import Client

    options = {"threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
    with Client(n_workers=WORKERS, **options) as client:
        yield functools.partial(client.submit, pure=False), future_result


def with_ipyparallel():
    import ipyparallel

    with ipyparallel.Cluster(n=WORKERS) as client:
        yield client.load_balanced_view().apply_async, future_result


CONTESTANTS = {
    "FunctionExecutor": ours,
    "ProcessPoolExecutor": standard,
    "Ray": with_ray,
    "Parsl": with_parsl,
    "Dask": with_dask,
    "ipyparallel": with_ipyparallel,
}


def timed(work):
    began = time.monotonic()
    work()
    return time.monotonic() - began


def measure(name):
    began = time.monotonic()
    with contextlib.contextmanager(CONTESTANTS[name])() as (submit, result):

        def calls(count):
            futures = [submit(abs, -number) for number in range(count)]
            assert [result(future) for future in futures] == list(range(count))

        assert result(submit(abs, -1)) == 1
        report(f"{name}: the first result, with import and start", time.monotonic() - began, "s")
        count = int(2000 * SCALE) + 1
        calls(count)
        count = int(SECONDS * count / timed(lambda: calls(count))) + 1
        seconds = statistics.median(timed(lambda: calls(count)) for _ in range(3))
        report(f"{name}: one future for each call", count / seconds, "calls/s")
        seconds = statistics.median(timed(lambda: calls(1)) for _ in range(int(500 * SCALE) + 1))
        report(f"{name}: one call", seconds * 1000, "ms")

        import numpy

        array = numpy.ones(int(100e6 * SCALE) // 8)

        def there_and_back():
            assert result(submit(numpy.asarray, array)).shape == array.shape

        seconds = statistics.median(timed(there_and_back) for _ in range(5))
        report(f"{name}: an array of {array.nbytes / 1e6:g} MB, there and back", seconds, "s")


def long_map():
    import flux

    count, peaks = int(1_000_000 * SCALE), []
    with flux.FunctionExecutor(WORKERS) as executor:
        executor.submit(int).result()
        began = time.monotonic()
        for number, value in enumerate(executor.map(lambda x: -x, range(count), buffersize=4096)):
            assert value == -number
            if number in (count // 10, count - 1):
                peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
        rate = count / (time.monotonic() - began)
    report(f"FunctionExecutor: map over {count:,} inputs", rate, "calls/s")
    report("  the caller's peak memory after a tenth", peaks[0], "MiB")
    report("  and at the end", peaks[1], "MiB")


def run_apart(name):
    """Returns whether it succeeded. What it logs is shown only if not."""
    python = Path(sys.executable)
    if name not in ("FunctionExecutor", "ProcessPoolExecutor", "map"):
        python = PEERS.absolute() / "bin/python"
        if not python.exists():
            subprocess.run([sys.executable, "-m", "venv", PEERS], check=True)
            subprocess.run([python, "-m", "pip", "install", "-q", *PACKAGES], check=True)
    namespace = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    with tempfile.TemporaryDirectory() as scratch:
        path = f"{python.parent}:{os.environ['PATH']}:/usr/sbin"
        variables = os.environ | NO_TELEMETRY | {"PATH": path, "HOME": scratch, "TMPDIR": scratch}
        # Peers are installed without bytecode at times, and must not compile at every start.
        for unwanted in ("FLUX_URI", "PYTHONDONTWRITEBYTECODE"):
            variables.pop(unwanted, None)
        with open(Path(scratch, "log"), "w+") as log:
            command = [*namespace, python, Path(__file__).absolute(), "inside", name]
            done = subprocess.run(command, cwd=scratch, env=variables, stderr=log, timeout=TIMEOUT)
            if done.returncode:
                log.seek(0)
                print(f"{name} failed:\n{log.read()[-3000:]}", file=sys.stderr)
    return not done.returncode


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["inside", "map"]:
            long_map()
        case ["inside", name]:
            measure(name)
        case names if is_ours():
            outcomes = [run_apart(name) for name in names or [*CONTESTANTS, "map"]]
            sys.exit(not all(outcomes))
