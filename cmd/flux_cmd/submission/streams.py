"""The options for a job's standard streams."""

import re
from typing import Annotated

from typer import Option

from flux.job import JobspecV1
from flux_cmd.cli import Options
from flux_cmd.submission.near_misses import warn_once

_NO_FILE = (None, "kvs", "none")
# Slurm's and LSF's patterns, and our tags with too few braces.
_NEARLY_A_TAG = r"%\d{0,2}[jJAx](?![A-Za-z0-9])|(?<!\{)\{(?:id|jobid|name|(?:id|task|node)\.\w+)\}"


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
                if near := re.search(_NEARLY_A_TAG, path or ""):
                    warn_once(
                        f"{near[0]} stays in the file's name; a tag is written like {{{{id}}}}"
                    )
                if self.label_io:
                    jobspec.setattr_shell_option(f"output.{stream}.label", True)
            if self.unbuffered:
                jobspec.setattr_shell_option(f"output.{stream}.buffer.type", "none")
