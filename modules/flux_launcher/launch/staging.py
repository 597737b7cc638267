"""Puts the files that a job brings along into its temporary directory."""

import os
import stat
from collections.abc import Iterable

from flux_common.formats.jobspec.program import File, StageIn
from flux_common.host.helper_python import python_command
from flux_launcher.state import Node
from flux_launcher.system.tools import run_tool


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


def extract_archives(node: Node, stage_in: StageIn, directory: str) -> None:
    os.makedirs(directory, exist_ok=True)
    patterns = ["--", stage_in.pattern] if stage_in.pattern else []
    variables = {"FLUX_URI": node.attrs["local-uri"], "FLUX_KVS_NAMESPACE": None}
    flux = python_command("import runpy; runpy.run_module('flux_cmd', run_name='__main__')")
    for name in stage_in.names:
        options = [f"--name={name}", f"--directory={directory}", "--overwrite", *patterns]
        command = [*flux, "archive", "extract", *options]
        run_tool(node.loop, node.children, command, variables)
