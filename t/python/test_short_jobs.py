"""A stream of short jobs takes short cuts in the launcher, which must lose nothing."""

from pathlib import Path

import psutil
from waiting import until

import flux.job

JOBS = 300
# Most are silent, as the short cuts expect. The others print, or outlive the short cuts.
SCRIPTS = {7: "echo out; echo err >&2", 13: "seq 30000", 29: "(sleep 0.05; echo late) &"}
EXPECTED = {
    7: ("out\n", "err\n"),
    13: ("".join(f"{n}\n" for n in range(1, 30001)), ""),
    29: ("late\n", ""),
}


def test_no_output_is_lost_and_nothing_is_left_open_or_lying_about(start):
    instance = start("-s1")
    with instance.connect() as handle:

        def submit(script):
            spec = flux.job.JobspecV1.from_command(["/bin/sh", "-c", script])
            return flux.job.submit_async(handle, spec)

        def output(future):
            result = flux.job.job_output(handle, future.get_id())
            return result.stdout, result.stderr

        launcher = psutil.Process(int(output(submit("echo $PPID"))[0]))
        descriptors = launcher.num_fds()
        futures = [submit(SCRIPTS.get(n % 30, ":")) for n in range(JOBS)]
        for n, future in enumerate(futures):
            assert output(future) == EXPECTED.get(n % 30, ("", "")), n
        output(submit("sleep 0.1"))
        until(lambda: launcher.num_fds() <= descriptors)  # Spare tripwires go a little later.
        assert not list(Path(handle.attr_get("rundir")).glob("jobtmp-*"))
