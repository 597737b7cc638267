"""The options that shape a job's environment and resource limits, and their rules."""

import os
import re
import resource
from fnmatch import translate
from functools import lru_cache
from typing import Annotated, NamedTuple

from typer import Option

from flux.job import JobspecV1
from flux.job._submission import encode_environment
from flux_cmd.cli import Options, warn

_MAX_FILE_DEPTH = 16
_SHELL_SYNTAX = r"""\w+=((['"]).*\2$|.*\s#)"""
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


def _matching(pattern: str, names: list[str]) -> list[str]:
    """Match a glob, or a regular expression that starts with a slash."""
    try:
        is_regex = pattern.startswith("/")
        regex = re.compile(pattern[1:].removesuffix("/") if is_regex else translate(pattern))
    except re.error as error:
        raise ValueError(f"{pattern} is not a regular expression: {error}") from None
    return [name for name in names if regex.match(name)]


@lru_cache(maxsize=1)
def _our_environment() -> dict[str, str]:
    return dict(os.environ)


@lru_cache(maxsize=1)
def _environment(rules: tuple[str, ...]) -> _Built:
    ours = _our_environment()
    variables = dict(ours)
    templates: dict[str, str] = {}
    for rule in _flattened(rules, 0):
        name, is_setting, value = rule.partition("=")
        if rule.startswith("-"):
            for name in _matching(rule[1:], [*variables, *templates]):
                variables.pop(name, None)
                templates.pop(name, None)
        elif is_setting:
            if name.split() != [name]:
                raise ValueError(f"--env={rule}: write NAME=VALUE, with no space in or after NAME")
            value = _substituted(rule, value, ours | variables | templates)
            keep, drop = (templates, variables) if "{{" in value else (variables, templates)
            keep[name] = value
            drop.pop(name, None)
        else:
            for name in _matching(rule, list(ours)):
                variables.setdefault(name, ours[name])
    return _Built(encode_environment(variables), templates)


def _substituted(rule: str, value: str, known: dict[str, str]) -> str:
    from string import Template

    try:
        return Template(value).substitute(known)
    except KeyError as error:
        raise ValueError(f"--env={rule}: the variable {error.args[0]} is not set") from None
    except ValueError:
        raise ValueError(f"--env={rule}: write $NAME, ${{NAME}}, or $$ for a dollar sign") from None


def _flattened(rules: tuple[str, ...], depth: int) -> list[str]:
    flat = []
    for rule in rules:
        if not rule.startswith("^"):
            flat.append(rule)
            continue
        if depth == _MAX_FILE_DEPTH:
            raise ValueError(f"{rule[1:]}: files of rules include each other without end")
        flat += _flattened(_rules_in(rule[1:]), depth + 1)
    return flat


@lru_cache(maxsize=_MAX_FILE_DEPTH)  # Once for a whole sweep: the file may be a pipe.
def _rules_in(path: str) -> tuple[str, ...]:
    from flux._reading import read_text
    from flux_cmd.submission.files import MAX_CARRIED

    lines = (line.strip() for line in read_text(os.path.expanduser(path), MAX_CARRIED).split("\n"))
    rules = tuple(line for line in lines if line and not line.startswith("#"))
    if like_shell := next(filter(re.compile(_SHELL_SYNTAX).match, rules), None):
        warn(f"{path}: quotes and # are part of the value, as in {like_shell}", "WARNING")
    return rules


@lru_cache(maxsize=1)
def _limits(rules: tuple[str, ...]) -> dict[str, int]:
    def current(name: str) -> int:
        return resource.getrlimit(getattr(resource, f"RLIMIT_{name.upper()}"))[0]

    limits = {name: current(name) for name in _USUAL_LIMITS}
    for rule in (rule for text in rules for rule in text.split(",")):
        pattern, is_setting, value = rule.removeprefix("-").partition("=")
        if not (names := _matching(pattern, list(_ALL_LIMITS))):
            raise ValueError(f"--rlimit={rule}: there is no such resource limit")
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
