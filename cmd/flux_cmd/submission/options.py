"""All the options that every submitting command has, and the job that they make."""

import json
import os
from functools import lru_cache
from typing import Annotated

from typer import Option

from flux.core.handle import Flux
from flux.job import JobID, JobspecV1
from flux.job._building.near_misses import check_key, check_text, warn_once
from flux.job._submission import Submission, encode_environment, requests, split
from flux_cmd.framework.values import parse_setting, parse_signal, parse_urgency, split_commas
from flux_cmd.submission.environment import EnvironmentOptions
from flux_cmd.submission.placement import PlacementOptions
from flux_cmd.submission.size import TaskOptions
from flux_cmd.submission.streams import StreamOptions
from flux_common import constants
from flux_common.formats.units import parse_fsd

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
        str | None, Option("--urgency", metavar="N", help="0 to 31, hold, default or expedite.")
    ] = None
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
    add_file: Annotated[
        list[str] | None,
        Option(
            "--add-file", metavar="NAME=FILE", help="Copy a small file into the job's {{tmpdir}}."
        ),
    ] = None
    dry_run: Annotated[bool, Option("--dry-run", help="Print the jobspec, and submit nothing.")] = (
        False
    )
    verbose: Annotated[int, Option("-v", "--verbose", count=True, help="Say more.")] = 0
    quiet: Annotated[bool, Option("--quiet", help="Do not print job ids.")] = False

    def submission(self, jobspec: JobspecV1) -> Submission:
        """Apply the options to a jobspec that has its command and its size."""
        jobspec.cwd = _absolute(self.cwd or os.curdir)
        if self.time_limit is not None:
            jobspec.duration = _seconds(self.time_limit)
        if self.job_name:
            jobspec.setattr("job.name", self.job_name)
        if self.signal is not None:
            name, _, time = self.signal.partition("@")
            warning = {"signum": parse_signal(name or "USR1"), "timeleft": parse_fsd(time or "60")}
            jobspec.setattr_shell_option("signal", warning)
        if self.add_file:
            from flux.job._building.files import added_file

            files = jobspec.attributes["system"].setdefault("files", {})
            for name, entry in map(added_file, self.add_file):
                if files.get(name, entry) != entry:
                    warn_once(f"--add-file: only the last {name} is added; name each with NAME=")
                files[name] = entry
        self.apply_placement(jobspec)
        self.apply_streams(jobspec)
        environment = self.apply_environment(jobspec)
        for setting in self.setopt or ():
            jobspec.setattr_shell_option(*_setting("--setopt", setting))
        for setting in self.setattr or ():
            jobspec.setattr(*_setting("--setattr", setting))
        if added := jobspec.environment:
            if not isinstance(added, dict):
                raise ValueError("--setattr: the environment must be a mapping")
            environment = encode_environment(json.loads(environment) | added)
        urgency = parse_urgency(self.urgency or "default")
        return Submission(split(jobspec)[0], environment, {}, urgency, self._flags())

    def _flags(self) -> int:
        flags = constants.FLUX_JOB_DEBUG if self.debug else 0
        for name in split_commas(self.flags):
            if name not in _FLAGS:
                raise ValueError(f"--flags: Unknown flag {name}")
            flags |= _FLAGS[name]
        return flags


class CommandOptions(JobOptions, TaskOptions):
    """For the commands that run a user's command as tasks."""

    def submission_of(self, command: list[str] | None) -> Submission:
        if not command:
            raise ValueError("job command and arguments are missing")
        return self.submission(self.sized_jobspec(command))


def submit_one(handle: Flux, submission: Submission, hold: bool = False) -> JobID:
    """With ``hold``, the job is not purged while the handle is open."""
    from flux.job._control import Hold
    from flux.job._submit import SubmitFuture

    payload = next(requests([submission])) | {"hold": Hold(handle).name if hold else None}
    return SubmitFuture(handle, "job-manager.submit", payload).get_id()


def whole_jobspec(submission: Submission) -> str:
    from flux_common.formats.jobspec.stored import StoredJobspec

    stored = StoredJobspec(submission.spec, None, dict(submission.overrides))
    return stored.whole(submission.environment).decode()


def _seconds(time_limit: str) -> float:
    try:
        return parse_fsd(time_limit) * (60 if time_limit[-1] in "0123456789." else 1)
    except ValueError:
        problem = "is neither minutes nor a duration, such as 30s, 5m, 1.5h or 2d"
        raise ValueError(f"--time-limit: {time_limit!r} {problem}") from None


def _absolute(directory: str) -> str:
    try:
        return os.path.abspath(directory)
    except FileNotFoundError:
        raise ValueError("the current directory no longer exists; leave it, or use --cwd") from None


def _setting(option: str, setting: str) -> tuple[str, object]:
    """KEY=VALUE, or ^KEY=FILE for a value that is in a file of JSON."""
    key, _, text = setting.removeprefix("^").partition("=")
    if not key:
        raise ValueError(f"{option}={setting}: expected KEY=VALUE")
    check_key(option, key)
    if not setting.startswith("^"):
        value = parse_setting(setting)[1]
        if value == text:
            check_text(option, key, text)
        return key, value
    content = _text_of(text)
    try:
        return key, json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{text} is not valid JSON: {error}") from None


@lru_cache(maxsize=8)  # Once for a whole sweep: the file may be a pipe.
def _text_of(path: str) -> str:
    from flux.job._building.files import MAX_CARRIED
    from flux_common.host.reading import read_text

    return read_text(path, MAX_CARRIED)
