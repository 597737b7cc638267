"""Finds out how long the Slurm or PBS job around this process has left.

A broker takes Slurm's variables out of its environment as it starts. So whoever asks later than
that passes a copy of the environment that was made before.
"""

import math
import os
import re
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

#: How often to ask again. A batch system has one controller, which all its users share.
POLL_SECONDS = 60.0
#: How long an answer may take. The first one holds up the start of an instance.
_PATIENCE_SECONDS = 5.0
#: Answers are rounded and take a while to come, so a smaller difference is no change of the limit.
_NOISE_SECONDS = 10.0

#: A Slurm job as squeue prints it: 7, an array's member 7_3, a heterogeneous job's component 7+1,
#: or a step of any of those, such as 7.0 or 7_3.batch.
SLURM_JOB = re.compile(r"(?P<job>\d+(?:[_+]\d+)?)(?:\.(?P<step>\w+(?:\+\d+)?))?", re.ASCII)


def under_batch_system(environment: Mapping[str, str] = os.environ) -> bool:
    return bool(environment.get("SLURM_JOB_ID") or environment.get("PBS_JOBID"))


def seconds_left(environment: Mapping[str, str] = os.environ) -> float | None:
    """Infinity if the job has no limit, and None if nobody can tell. This may block for seconds."""
    left = ask_batch_system(environment)
    # Slurm sets this from 23.02 on. It goes stale when the limit is changed, so it comes second.
    end = environment.get("SLURM_JOB_END_TIME", "")
    if left is None and end.isdecimal() and float(end) > time.time():
        return float(end) - time.time()
    return left


def ask_batch_system(environment: Mapping[str, str]) -> float | None:
    """The same, but only from a fresh answer, so this is the one to ``follow``."""
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        if environment.get("SLURM_JOB_ID"):
            return _ask_slurm(environment)
        if environment.get("PBS_JOBID"):
            return _ask_pbs(environment)
    return None


def follow(
    ask: Callable[[], float | None],
    left: float | None,
    on_change: Callable[[float], None],
    period: float = POLL_SECONDS,
) -> None:
    """Tell ``on_change`` the seconds left whenever the limit moves. This never returns.

    ``left`` is what is known now. When ``ask`` has no answer, nothing changes.
    """
    end = math.inf if left is None else time.time() + left
    while True:
        time.sleep(period)
        if (left := ask()) is None:
            continue
        if not math.isclose(time.time() + left, end, rel_tol=0, abs_tol=_NOISE_SECONDS):
            end = time.time() + left
            on_change(left)


def _ask_slurm(environment: Mapping[str, str]) -> float | None:
    if not (match := SLURM_JOB.fullmatch(environment["SLURM_JOB_ID"])):
        return None
    job = match["job"]
    # One member of an array has the id of the array itself, for which squeue lists them all.
    if job == environment.get("SLURM_ARRAY_JOB_ID") and "SLURM_ARRAY_TASK_ID" in environment:
        job += f"_{environment['SLURM_ARRAY_TASK_ID']}"
    command = ["squeue", "--noheader", f"--jobs={job}", "--states=RUNNING", "--format=%L"]
    # A heterogeneous job has a line for each component.
    return min(map(_seconds, output_of(command, environment).split()), default=None)


def _ask_pbs(environment: Mapping[str, str]) -> float | None:
    text = output_of(["qstat", "-f", environment["PBS_JOBID"]], environment)
    fields = dict(re.findall(r"^ +(\S+) = (.*\S)", text, re.MULTILINE))
    if fields.get("job_state") != "R":
        return None
    limit = _seconds(fields.get("Resource_List.walltime", "UNLIMITED"))
    # PBS Professional and Torque differ in this name. Both update the time used only now and then.
    if started := fields.get("stime") or fields.get("start_time"):
        used = time.time() - time.mktime(time.strptime(started))
    else:
        used = _seconds(fields.get("resources_used.walltime", "0"))
    return max(limit - used, 0.0)


def output_of(
    command: list[str], environment: Mapping[str, str], seconds: float = _PATIENCE_SECONDS
) -> str:
    """Run a command of the batch system. A failure raises as in ``subprocess.run``."""
    # Users set SQUEUE_ variables to choose which jobs they see, and those could hide ours.
    plain = {name: value for name, value in environment.items() if not name.startswith("SQUEUE_")}
    result = subprocess.run(
        command,
        env=plain,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=seconds,
        check=True,
    )
    return os.fsdecode(result.stdout)


def _seconds(text: str) -> float:
    """Reads [[[DAYS-]HOURS:]MINUTES:]SECONDS. Other words, such as NOT_SET, raise ValueError."""
    if text == "UNLIMITED":
        return math.inf
    parts = reversed(re.split("[-:]", text))
    return float(sum(int(n) * unit for n, unit in zip(parts, (1, 60, 3600, 86400), strict=False)))
