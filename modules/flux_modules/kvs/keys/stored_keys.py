"""Keys as they are stored: the number of a namespace, a dot, and the user's key."""

import errno
import re

from flux_common.errors import invalid
from flux_common.formats.jobspec.stored import job_key
from flux_common.protocol.kvs import MAX_KEY, PRIMARY_NAMESPACE

PRIMARY = "0"
#: SQLite's integers are signed.
MAX_JOB_ID = (1 << 63) - 1

_JOB_DEPTH = 5
_JOB_DIRECTORY = re.compile(r"0\.job\.((?:[0-9a-f]{4}\.){3}[0-9a-f]{4})(?:\.|\Z)")
_GUEST_NAMESPACE = re.compile(r"job-([0-9]{1,19})")
_UNUSABLE = re.compile("[\0\ud800-\udfff]")


def check_name(name: str, what: str) -> None:
    if len(name) > MAX_KEY:
        raise OSError(errno.ENAMETOOLONG, f"a {what} is over the limit of {MAX_KEY} characters")
    if _UNUSABLE.search(name):
        raise invalid(f"a {what} must be UTF-8 with no NUL in it")


def builtin_root(namespace: str) -> str | None:
    """The stored key of a root that needs no creating. A job's guest namespace is an alias."""
    if namespace == PRIMARY_NAMESPACE:
        return PRIMARY
    if (guest := _GUEST_NAMESPACE.fullmatch(namespace)) and int(guest[1]) <= MAX_JOB_ID:
        return job_directory(int(guest[1])) + ".guest"
    return None


def job_directory(jobid: int) -> str:
    return f"{PRIMARY}.{job_key(jobid)}"


def is_above_jobs(stored: str) -> bool:
    """Whether this is one of the directories that exist only while there are jobs in them."""
    return f"{stored}.".startswith(f"{PRIMARY}.job.") and stored.count(".") <= _JOB_DEPTH


def join(root: str, key: str) -> str:
    check_name(key, "key")
    return ".".join([root, *filter(None, key.split("."))])


def job_of(stored: str) -> tuple[int, str] | None:
    """For a key in a job's directory: the job's id, and the rest of the key."""
    match = _JOB_DIRECTORY.match(stored)
    return (int(match[1].replace(".", ""), 16), stored[match.end() :]) if match else None


def below(stored: str) -> tuple[str, str]:
    """The range of the keys under a directory. A slash sorts just after a dot."""
    return f"{stored}.", f"{stored}/"


def root_of(stored: str) -> str:
    """The root of the namespace that a key is in. For a job's guest keys, that is the alias."""
    if (job := job_of(stored)) and job[1].startswith("guest."):
        return f"{job_directory(job[0])}.guest"
    return stored.partition(".")[0]
