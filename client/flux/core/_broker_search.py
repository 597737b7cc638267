"""Finds an instance among the processes of a host."""

import errno
import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from flux_common.host.helper_python import python_command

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
    """Looks on the job's first node, by running ourselves there with ``here`` set."""
    if here:
        for process in psutil.process_iter(["environ"]):
            if (process.info["environ"] or {}).get("SLURM_JOB_ID") == jobid:
                for path in _broker_sockets(process.pid):
                    if path.endswith("/local-0"):
                        return f"local://{path}"
        raise OSError(errno.ENOENT, f"Slurm job {jobid} has no Flux instance on its first node")
    srun = ["srun", "--overlap", f"--jobid={jobid}", "-N1", "-n1", "--relative=0", "--mpi=none"]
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
