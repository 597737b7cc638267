"""Finds an instance among the processes of a host."""

import errno
import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from flux_common.errors import invalid
from flux_common.formats.hostlist import Hostlist
from flux_common.host.helper_python import python_command
from flux_common.host.time_limit import SLURM_JOB, output_of

_SRUN_SECONDS = 60


def of_process(pid: int) -> str:
    """The URI of a broker, of the instance that a ``flux start`` runs, or of a process's own."""
    try:
        process = psutil.Process(pid)
        environment, words = process.environ(), process.cmdline()
        sockets = _broker_sockets(pid)
        for child in process.children():
            with suppress(psutil.NoSuchProcess):
                sockets += _broker_sockets(child.pid) if child.cmdline() == words else []
    except (psutil.NoSuchProcess, OverflowError):
        raise OSError(errno.ESRCH, f"there is no process {pid}") from None
    except psutil.AccessDenied:
        raise OSError(errno.EACCES, f"process {pid} belongs to another user") from None
    if sockets:
        return f"local://{min(sockets)}"
    if "FLUX_URI" not in environment:
        raise OSError(
            errno.ENOENT, f"process {pid} is neither a Flux broker nor inside an instance"
        )
    return environment["FLUX_URI"]


def of_slurm_job(jobid: str, here: bool) -> str:
    """Looks on the first node of a job or step, by running ourselves there with ``here`` set."""
    if not (match := SLURM_JOB.fullmatch(jobid)):
        forms = "such as 7, 7_3, 7+1 or 7.0"
        raise invalid(f"slurm:{jobid}: {jobid!r} is not a number of a running job or step, {forms}")
    job, step = match["job"], match["step"]
    if here:
        return _of_slurm_job_here(job, step)
    # Each member of an array, and each component of a heterogeneous job, has a plain number too.
    jobs = _squeue(jobid, f"--jobs={job}", "--states=RUNNING", "--format=%i %A")
    if not (found := next((pair for pair in jobs.items() if job in pair), None)):
        raise OSError(errno.ENOENT, f"Slurm runs no job or step {jobid}")
    name, number = found
    where = ["--relative=0"]
    if step and step[0].isdecimal():
        steps = _squeue(jobid, f"--jobs={number}", "--steps", "--format=%i %N")
        if not (hosts := steps.get(f"{name}.{step}") or steps.get(f"{number}.{step}")):
            raise OSError(errno.ENOENT, f"Slurm runs no job or step {jobid}")
        where = [f"--nodelist={Hostlist(hosts)[0]}"]
    if "+" in name:
        # The tasks of every component have the first one's number in their environment.
        number, component = name.split("+")
        where.append(f"--het-group={component}")
    jobid = f"{number}.{step}" if step else number
    srun = ["srun", "--overlap", f"--jobid={number}", *where, "-N1", "-n1", "--mpi=none"]
    flux = python_command("from flux_cmd.main import main; main()")
    search = [*flux, "uri", f"slurm:{jobid}?here&remote"]
    result = subprocess.run(
        [*srun, f"--immediate={_SRUN_SECONDS}", *search],
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    if result.returncode:
        reason = os.fsdecode(result.stderr).partition("\n")[0]
        raise OSError(errno.ENOENT, re.sub("^flux-uri: (ERROR: )?", "", reason))
    return os.fsdecode(result.stdout).splitlines()[-1]


def _of_slurm_job_here(job: str, step: str | None) -> str:
    node = os.environ.get("SLURMD_NODENAME")
    for process in psutil.process_iter(["environ"]):
        variables = process.info["environ"] or {}
        in_step = not step or variables.get("SLURM_STEP_ID", "batch") == step.partition("+")[0]
        # One machine may be several of Slurm's nodes.
        on_node = not node or variables.get("SLURMD_NODENAME", node) == node
        if variables.get("SLURM_JOB_ID") == job and in_step and on_node:
            for path in _broker_sockets(process.pid):
                if path.endswith("/local-0"):
                    return f"local://{path}"
    which = f"step {job}.{step}" if step else f"job {job}"
    raise OSError(errno.ENOENT, f"Slurm {which} has no Flux instance on its first node")


def _squeue(jobid: str, *options: str) -> dict[str, str]:
    """The second field of each line that squeue prints, by the first."""
    try:
        lines = output_of(["squeue", "--noheader", *options], os.environ, _SRUN_SECONDS)
    except subprocess.CalledProcessError as error:
        raise OSError(errno.ENOENT, f"slurm:{jobid}: {os.fsdecode(error.stderr).strip()}") from None
    except subprocess.TimeoutExpired:
        raise OSError(errno.ETIMEDOUT, f"slurm:{jobid}: squeue does not answer") from None
    return dict(line.strip().partition(" ")[::2] for line in lines.splitlines())


def _broker_sockets(pid: int) -> list[str]:
    """The paths named ``local-RANK`` that a process listens on."""
    held, table = set(), b""
    with suppress(OSError):
        table = Path(f"/proc/{pid}/net/unix").read_bytes()
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                held.add(os.readlink(descriptor))
    bound = re.findall(r"^(?:\S+ +){6}(\d+) (/.*/local-\d+)$", os.fsdecode(table), re.MULTILINE)
    return [path for inode, path in bound if f"socket:[{inode}]" in held]
