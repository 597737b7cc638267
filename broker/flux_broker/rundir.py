"""The private directory that holds an instance's sockets and its jobs' temporary files."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from flux._errors import invalid

# A socket's path holds 107 bytes, and ours end in something like /local-1048575.
_MAX_PATH = 107 - len("/local-1048575")


@contextmanager
def rundir(requested: str | None) -> Iterator[str]:
    """Make the directory and remove it afterwards. One that was there before is left."""
    if requested:
        path = os.path.abspath(requested)
        if len(os.fsencode(path)) > _MAX_PATH:
            raise invalid(f"rundir {path} is too long for sockets: the limit is {_MAX_PATH} bytes")
        if os.path.isdir(path):
            yield path
            return
        os.mkdir(path, 0o700)
    else:
        fits = len(os.fsencode(f"{tempfile.gettempdir()}/flux-12345678")) <= _MAX_PATH
        path = tempfile.mkdtemp(prefix="flux-", dir=None if fits else "/tmp")
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)
