"""Puts the files that a job brings along into its temporary directory."""

import os
import stat
from collections.abc import Iterable

from flux._jobs.files import File


def write_files(files: Iterable[File], directory: str) -> None:
    # Links come last, so that nothing is written through one.
    for file in sorted(files, key=lambda file: stat.S_ISLNK(file.mode)):
        path, permissions = os.path.join(directory, file.path), stat.S_IMODE(file.mode)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if stat.S_ISLNK(file.mode):
            os.symlink(file.data, os.fsencode(path))
        elif stat.S_ISDIR(file.mode):
            os.makedirs(path, exist_ok=True)
            os.chmod(path, permissions | stat.S_IRWXU)
        else:
            with open(path, "wb") as output:
                output.write(file.data)
                output.truncate(file.size)
            os.chmod(path, permissions)
