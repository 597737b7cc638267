"""The options for a job's standard streams."""

import re
from typing import Annotated

from typer import Option

from flux.job import JobspecV1
from flux.job._building.near_misses import warn_once
from flux_cmd.framework.cli import Options

_NO_FILE = (None, "kvs", "none")
_TAG = r"""(?x) \{\{ (?: (?:job)?id (?:\.(?:f58|f58plain|dec|hex|dothex|kvs))?
    | name | size | ntasks | nnodes | tmpdir | taskid | task\.(?:id|rank|index|localid)
    | node\.(?:id|name|broker_rank|cores|gpus|ncores|ntasks) ) \}\}"""
_NEARLY_A_TAG = r"""(?x) \{\{ [^{}]* \}* | \{ (?: id | jobid | name | (?:id|task|node)\.\w+ ) \}+
    | %\d{0,2}[jJAx] (?![A-Za-z0-9])  # Slurm's and LSF's"""


class StreamOptions(Options):
    input: Annotated[
        str | None, Option("--input", metavar="FILE", help="Read standard input from FILE.")
    ] = None
    output: Annotated[
        str | None,
        Option("--output", metavar="TEMPLATE", help="Write output to a file, like out.{{id}}."),
    ] = None
    error: Annotated[
        str | None, Option("--error", metavar="TEMPLATE", help="Write standard error to a file.")
    ] = None
    label_io: Annotated[
        bool, Option("-l", "--label-io", help="Start each line with its task's rank.")
    ] = False
    unbuffered: Annotated[
        bool, Option("-u", "--unbuffered", help="Pass output on without waiting for whole lines.")
    ] = False

    def apply_streams(self, jobspec: JobspecV1) -> None:
        if self.input:
            jobspec.stdin = self.input
        for stream, path in (("stdout", self.output), ("stderr", self.error)):
            if path not in _NO_FILE:
                setattr(jobspec, stream, path)
                _check_tags(path or "")
                if self.label_io:
                    jobspec.setattr_shell_option(f"output.{stream}.label", True)
            if self.unbuffered:
                jobspec.setattr_shell_option(f"output.{stream}.buffer.type", "none")


def _check_tags(path: str) -> None:
    """With a mistyped tag, jobs or tasks would write over each other's output."""
    if ("{" in path or "%" in path) and (near := re.search(_NEARLY_A_TAG, re.sub(_TAG, "/", path))):
        warn_once(f"{near[0]} stays in the file's name: it is no tag, such as {{{{id}}}}")
