"""Keys as they are stored: the number of a namespace, a dot, and the user's key."""

import errno
import re

from flux._errors import invalid
from flux._jobs.stored import job_key
from flux._kvs_protocol import MAX_KEY, PRIMARY_NAMESPACE

PRIMARY = "0"

_JOB_DIRECTORY = re.compile(r"0\.job\.((?:[0-9a-f]{4}\.){3}[0-9a-f]{4})(?:\.|\Z)")
_GUEST_NAMESPACE = re.compile(r"job-([0-9]{1,19})")
_UNUSABLE = re.compile("[\0\ud800-\udfff]")


def check_name(name: str, what: str) -> None:
    if len(name) > MAX_KEY:
        raise OSError(errno.ENAMETOOLONG, f"a {what} is over the limit of {MAX_KEY} characters")
    if _UNUSABLE.search(name):
        raise invalid(f"a {what} must be UTF-8 with no NUL in it")


def is_builtin(namespace: str) -> bool:
    return namespace == PRIMARY_NAMESPACE or bool(_GUEST_NAMESPACE.fullmatch(namespace))


def root_of(namespace: str, numbers: dict[str, int]) -> str:
    """The stored key of a namespace's root. A job's guest namespace is an alias."""
    if namespace == PRIMARY_NAMESPACE:
        return PRIMARY
    if guest := _GUEST_NAMESPACE.fullmatch(namespace):
        return f"{PRIMARY}.{job_key(int(guest[1]))}.guest"
    if namespace not in numbers:
        raise OSError(errno.ENOTSUP, f"there is no KVS namespace {namespace}")
    return str(numbers[namespace])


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
