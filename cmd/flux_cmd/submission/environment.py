"""The options that shape a job's environment and resource limits."""

import os
import resource
from functools import lru_cache
from typing import Annotated, NamedTuple

from typer import Option

from flux.job import JobspecV1
from flux.job._submission import encode_environment
from flux_cmd.framework.cli import Options

_USUAL_LIMITS = ("cpu", "fsize", "data", "stack", "core", "nofile", "as", "rss", "nproc")
_ALL_LIMITS = (*_USUAL_LIMITS, "memlock", "msgqueue", "nice", "rtprio", "rttime", "sigpending")


class EnvironmentOptions(Options):
    env: Annotated[
        list[str] | None,
        Option(
            "--env", metavar="RULE", help="NAME=VALUE, PATTERN to add, -PATTERN to drop, ^FILE."
        ),
    ] = None
    env_remove: Annotated[
        list[str] | None,
        Option("--env-remove", metavar="PATTERN", help="The same as --env=-PATTERN."),
    ] = None
    env_file: Annotated[
        list[str] | None, Option("--env-file", metavar="FILE", help="The same as --env=^FILE.")
    ] = None
    rlimit: Annotated[
        list[str] | None,
        Option(
            "--rlimit", metavar="RULE", help="NAME=VALUE, PATTERN to pass on, -PATTERN to drop."
        ),
    ] = None

    def apply_environment(self, jobspec: JobspecV1) -> str:
        """Returns the text of the environment, which goes beside the jobspec."""
        rules = {
            "--env": iter(self.env or ()),
            "--env-remove": (f"-{pattern}" for pattern in self.env_remove or ()),
            "--env-file": (f"^{path}" for path in self.env_file or ()),
        }
        built = _environment(tuple(next(rules[name]) for name in self.given if name in rules))
        if built.templates:
            jobspec.setattr_shell_option("env-expand", built.templates)
        if limits := _limits(tuple(self.rlimit or ())):
            jobspec.setattr_shell_option("rlimit", dict(limits))
        return built.text


class _Built(NamedTuple):
    text: str
    templates: dict[str, str]


@lru_cache(maxsize=1)
def _our_environment() -> dict[str, str]:
    return dict(os.environ)


@lru_cache(maxsize=1)
def _environment(rules: tuple[str, ...]) -> _Built:
    if not rules:
        return _Built(encode_environment(_our_environment()), {})
    from flux.job._building.environment_rules import Environment

    environment = Environment(_our_environment())
    environment.apply(rules)
    return _Built(encode_environment(environment.variables), environment.templates)


@lru_cache(maxsize=1)
def _limits(rules: tuple[str, ...]) -> dict[str, int]:
    def current(name: str) -> int:
        return resource.getrlimit(getattr(resource, f"RLIMIT_{name.upper()}"))[0]

    limits = {name: current(name) for name in _USUAL_LIMITS}
    for rule in (rule for text in rules for rule in text.split(",")):
        from flux.job._building.environment_rules import matching

        pattern, is_setting, value = rule.removeprefix("-").partition("=")
        if not (names := matching(pattern, _ALL_LIMITS)):
            raise ValueError(f"--rlimit={rule}: there is no such resource limit")
        if is_setting and rule.startswith("-"):
            raise ValueError(f"--rlimit={rule}: a rule drops a limit or sets it, but not both")
        for name in names:
            if rule.startswith("-"):
                limits.pop(name, None)
            elif not is_setting:
                limits[name] = current(name)
            elif value in ("unlimited", "infinity", "inf"):
                limits[name] = resource.RLIM_INFINITY
            elif value.isdecimal():
                limits[name] = int(value)
            else:
                raise ValueError(f"--rlimit={rule}: the value must be a number or 'unlimited'")
    return limits
