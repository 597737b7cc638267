"""Warns of text that was probably meant as an instruction, but is valid as it stands."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import islice

from flux_cmd.framework.cli import warn

_MAX_WARNINGS = 10
_MAX_EXCERPT = 200
_SHELL_OPTIONS = (
    *("cpu-affinity", "env-expand", "exit-on-error", "exit-timeout", "gpu-affinity", "mpi", "pmi"),
    *("oom.adjust", "per-resource.type", "per-resource.count", "pmi-simple.nomap", "pty", "rlimit"),
    *("signal.signum", "signal.timeleft", "stage-in", "taskmap.scheme", "taskmap.value", "verbose"),
    *("input.stdin.type", "input.stdin.path", "input.limit", "input.batch-timeout"),
    *(
        f"output.{stream}.{key}"
        for stream in ("stdout", "stderr")
        for key in ("type", "path", "label", "buffer.type")
    ),
)
_SYSTEM_ATTRIBUTES = (
    *("bank", "constraints", "cwd", "dependencies", "duration", "environment", "exec.test"),
    *("files", "job.name", "memory", "project", "queue", "requeue", "retries"),
    *(f"shell.options.{key}" for key in _SHELL_OPTIONS),
)
_SWITCHES = ("exit-on-error", "interactive", "label", "nomap", "pty", "stage-in", "verbose")
_EVENTS = (
    *("submit", "validate", "depend", "priority", "alloc", "start", "finish", "release", "free"),
    *("clean", "exception", "retry", "memo", "urgency", "exec.shell.init", "exec.shell.start"),
    *("exec.init", "exec.starting", "exec.shell.task-exit", "exec.complete", "exec.done"),
)


@lru_cache(maxsize=256)  # A sweep reads its options again for each job.
def warn_once(sentence: str) -> None:
    warn(sentence, "WARNING")


def warn_of_first(sentences: Iterable[str]) -> None:
    """Warn of the first few, since a wrong file may earn a warning for each of its lines."""
    for sentence in islice(sentences, _MAX_WARNINGS):
        warn_once(sentence)


def excerpt(text: str) -> str:
    return text if len(text) <= _MAX_EXCERPT else f"{text[:_MAX_EXCERPT]}..."


@lru_cache(maxsize=256)
def check_key(option: str, key: str) -> None:
    """Any key may be set with --setopt or --setattr, so a mistyped one would just do nothing."""
    if key.split() != [key] or "," in key:
        warn_once(f"{option}: the key is {key!r}; write one KEY=VALUE, with no space around the =")
        return
    if option == "--setopt":
        meant = _similar_key(key, _SHELL_OPTIONS)
    else:
        inner = key.removeprefix("attributes.").lstrip(".").removeprefix("system.")
        meant = None if inner.startswith("user.") else _similar_key(inner, _SYSTEM_ATTRIBUTES)
    if meant:
        warn_once(f"{option}: {key} means nothing to Flux (did you mean {meant}?)")


def check_text(option: str, key: str, text: str) -> None:
    """Of a value that is not JSON, and so is taken as text."""
    if text.startswith(("{", '["', "['", "[{")) and not text.startswith("{{"):
        warn_once(f"{option}: {excerpt(text)} is not valid JSON, so {key} is set to that text")
    elif key.split(".")[-1] in _SWITCHES and text.lower() in ("false", "no", "n", "off", "none"):
        warn_once(f"{option}: any text turns {key} on, even {text}; to turn it off, write {key}=0")


def check_event(name: str | None) -> None:
    """The wait for an event that never comes ends with the job, as if it had come."""
    if name and name not in _EVENTS:
        from difflib import get_close_matches

        for meant in get_close_matches(excerpt(name).lower(), _EVENTS, 1, 0.75):
            warn_once(f"--wait-event: {name} is no usual event (did you mean {meant}?)")


def _similar_key(key: str, known: Iterable[str]) -> str | None:
    """A known key that is like this one, unless this one is known itself."""
    parts, paths = key.split("."), [each.split(".") for each in known]
    for depth, part in enumerate(parts):
        paths = [path for path in paths if len(path) > depth]
        if not (matching := [path for path in paths if path[depth] == part]):
            from difflib import get_close_matches

            keys = {path[depth]: path[: depth + 1] for path in paths}
            keys |= {"-".join(path[depth:]): path for path in paths}
            similar = get_close_matches(excerpt(part).lower(), keys, 1, 0.66)
            return ".".join(keys[similar[0]]) if similar else None
        paths = matching
    return None
