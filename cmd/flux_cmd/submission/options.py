"""All the options that every submitting command has, and the job that they make."""

import copy
import json
import os
from pathlib import Path
from typing import Annotated, TypeVar

from typer import Option

from flux import constants
from flux._jobs.stored import StoredJobspec
from flux.job import JobspecV1
from flux.job._submission import Submission, encode_environment, split
from flux.util import parse_fsd
from flux_cmd.submission.environment import EnvironmentOptions
from flux_cmd.submission.placement import PlacementOptions
from flux_cmd.submission.size import TaskOptions
from flux_cmd.submission.streams import StreamOptions
from flux_cmd.values import parse_setting, parse_signal, parse_urgency

T = TypeVar("T", bound="JobOptions")

_FLAGS = {
    "debug": constants.FLUX_JOB_DEBUG,
    "waitable": constants.FLUX_JOB_WAITABLE,
    "novalidate": constants.FLUX_JOB_NOVALIDATE,
}


class JobOptions(EnvironmentOptions, StreamOptions, PlacementOptions):
    time_limit: Annotated[
        str | None,
        Option("-t", "--time-limit", metavar="TIME", help="Minutes, or a duration such as 30s."),
    ] = None
    job_name: Annotated[str | None, Option("--job-name", metavar="NAME", help="Name the job.")] = (
        None
    )
    cwd: Annotated[str | None, Option("--cwd", metavar="DIR", help="Run in this directory.")] = None
    urgency: Annotated[
        str, Option("--urgency", metavar="N", help="0 to 31, hold, default or expedite.")
    ] = "default"
    flags: Annotated[
        list[str] | None, Option("--flags", metavar="LIST", help="waitable, debug, novalidate.")
    ] = None
    debug: Annotated[bool, Option("--debug", help="The same as --flags=debug.")] = False
    signal: Annotated[
        str | None,
        Option("--signal", metavar="SIG@TIME", help="Send SIG this long before the time limit."),
    ] = None
    setopt: Annotated[
        list[str] | None, Option("-o", "--setopt", metavar="KEY=VALUE", help="Set a shell option.")
    ] = None
    setattr: Annotated[
        list[str] | None,
        Option("-S", "--setattr", metavar="KEY=VALUE", help="Set an attribute of the jobspec."),
    ] = None
    dry_run: Annotated[bool, Option("--dry-run", help="Print the jobspec, and submit nothing.")] = (
        False
    )
    verbose: Annotated[int, Option("-v", "--verbose", count=True, help="Say more.")] = 0
    quiet: Annotated[bool, Option("--quiet", help="Do not print job ids.")] = False

    def submission(self, jobspec: JobspecV1) -> Submission:
        """Apply the options to a jobspec that has its command and its size."""
        jobspec.cwd = _absolute(self.cwd or os.curdir)
        if self.time_limit:
            unit = "m" if self.time_limit[-1] in "0123456789." else ""
            parse_fsd(self.time_limit)
            jobspec.duration = self.time_limit + unit
        if self.job_name:
            jobspec.setattr("job.name", self.job_name)
        if self.signal is not None:
            name, _, time = self.signal.partition("@")
            warning = {"signum": parse_signal(name or "USR1"), "timeleft": parse_fsd(time or "60")}
            jobspec.setattr_shell_option("signal", warning)
        self.apply_placement(jobspec)
        self.apply_streams(jobspec)
        environment = self.apply_environment(jobspec)
        for setting in self.setopt or ():
            jobspec.setattr_shell_option(*parse_setting(setting))
        for setting in self.setattr or ():
            jobspec.setattr(*_attribute(setting))
        if jobspec.environment:
            environment = encode_environment(json.loads(environment) | jobspec.environment)
        return Submission(
            split(jobspec)[0], environment, {}, parse_urgency(self.urgency), self._flags()
        )

    def _flags(self) -> int:
        flags = constants.FLUX_JOB_DEBUG if self.debug else 0
        for name in (name for names in self.flags or () for name in names.split(",")):
            if name not in _FLAGS:
                raise ValueError(f"--flags: Unknown flag {name}")
            flags |= _FLAGS[name]
        return flags

    def replacing(self: T, placeholder: str, text: str) -> T:
        """A copy, with a placeholder such as ``{cc}`` filled in wherever it stands."""
        filled = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, str):
                vars(filled)[name] = value.replace(placeholder, text)
            elif isinstance(value, list):
                vars(filled)[name] = [item.replace(placeholder, text) for item in value]
        return filled


class CommandOptions(JobOptions, TaskOptions):
    """For the commands that run a user's command as tasks."""

    def submission_of(self, command: list[str] | None) -> Submission:
        if not command:
            raise ValueError("job command and arguments are missing")
        return self.submission(self.sized_jobspec(command))


def whole_jobspec(submission: Submission) -> str:
    stored = StoredJobspec(submission.spec, None, dict(submission.overrides))
    return stored.whole(submission.environment).decode()


def _absolute(directory: str) -> str:
    try:
        return os.path.abspath(directory)
    except FileNotFoundError:
        raise ValueError("the current directory no longer exists; leave it, or use --cwd") from None


def _attribute(setting: str) -> tuple[str, object]:
    if not setting.startswith("^"):
        return parse_setting(setting)
    key, _, path = setting[1:].partition("=")
    try:
        return key, json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
