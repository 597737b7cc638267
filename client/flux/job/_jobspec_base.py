"""A jobspec of any version (RFC 14): its parts, and the attributes that are set on it."""

import json
import math
import os
import stat
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, TypeVar

from flux_common.formats.fields import get_treedict, set_treedict
from flux_common.formats.units import parse_fsd

J = TypeVar("J", bound="Jobspec")
Path = str | os.PathLike[str]
Table = dict[str, Any]

_MISSING = object()
_MAX_RESOURCE_DEPTH = 64


def _require(table: Any, what: str, *keys: str) -> None:
    if not isinstance(table, Mapping):
        raise TypeError(f"{what} must be a mapping")
    for key in keys:
        if key not in table:
            raise ValueError(f"{key} is a required key of {what}")


def _check_list(value: Any, what: str) -> None:
    if isinstance(value, (str, bytes)) or not isinstance(value, Sequence):
        raise TypeError(f"{what} must be a list")


def check_command(command: Any) -> None:
    _check_list(command, "the command")
    if not command or not all(isinstance(word, str) for word in command):
        raise TypeError("the command must be a list of one or more strings")


def _check_resources(resources: Any, depth: int = 0) -> None:
    _check_list(resources, "resources")
    if depth > _MAX_RESOURCE_DEPTH:
        raise ValueError(f"resources may be nested at most {_MAX_RESOURCE_DEPTH} deep")
    for resource in resources:
        _require(resource, "a resource", "type", "count")
        if isinstance(resource["count"], int) and resource["count"] < 0:
            raise ValueError("the count of a resource must not be negative")
        _check_resources(resource.get("with", ()), depth + 1)


def _path(value: Any) -> str:
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(f"a path must be a string or a Path, not {type(value).__name__}")
    return os.fsdecode(value)


class _Redirection:
    """The file that a standard stream is connected to, or None."""

    def __init__(self, key: str) -> None:
        self._key = f"attributes.system.shell.options.{key}"

    def __get__(self, jobspec: "Jobspec | None", _: type) -> Any:
        return self if jobspec is None else get_treedict(jobspec.jobspec, f"{self._key}.path")

    def __set__(self, jobspec: "Jobspec", value: Path) -> None:
        path = _path(value)
        jobspec.setattr(f"{self._key}.type", "file")
        jobspec.setattr(f"{self._key}.path", path)


class Jobspec:
    """``resources``, ``tasks`` and ``attributes`` are live: changing them changes the job."""

    top_level_keys = frozenset({"resources", "tasks", "attributes", "version"})

    stdin = input = _Redirection("input.stdin")
    stdout = output = _Redirection("output.stdout")
    stderr = error = _Redirection("output.stderr")

    def __init__(
        self, resources: list[Table], tasks: list[Table], attributes: Table, version: int
    ) -> None:
        _check_resources(resources)
        _check_list(tasks, "tasks")
        for task in tasks:
            _require(task, "a task", "command", "slot", "count")
            check_command(task["command"])
        _require(attributes, "attributes")
        if not isinstance(version, int) or version < 1:
            raise ValueError("version must be an integer of at least 1")
        self.jobspec: Table = {
            "resources": resources,
            "tasks": tasks,
            "attributes": attributes,
            "version": version,
        }

    @classmethod
    def from_yaml_stream(cls: type[J], yaml_stream: str | bytes | IO[Any]) -> J:
        """Read YAML, or JSON."""
        import yaml

        content = yaml_stream if isinstance(yaml_stream, (str, bytes)) else yaml_stream.read()
        try:
            try:
                table = json.loads(content)  # PyYAML misreads JSON's tabs, exponents and escapes.
            except ValueError:
                table = yaml.safe_load(content)
        except (yaml.YAMLError, RecursionError) as error:
            raise ValueError(f"the jobspec is not YAML: {' '.join(str(error).split())}") from None
        return cls._from_table(table)

    @classmethod
    def from_yaml_file(cls: type[J], filename: Path) -> J:
        with open(filename, "rb") as file:
            return cls.from_yaml_stream(file)

    @classmethod
    def _from_table(cls: type[J], table: Any) -> J:
        _require(table, "a jobspec", *sorted(cls.top_level_keys))
        if extra := table.keys() - cls.top_level_keys:
            raise ValueError(f"a jobspec has no key {min(map(str, extra))}")
        return cls(**table)

    @property
    def resources(self) -> Any:
        return self.jobspec["resources"]

    @property
    def tasks(self) -> Any:
        return self.jobspec["tasks"]

    @property
    def attributes(self) -> Any:
        return self.jobspec["attributes"]

    @property
    def version(self) -> Any:
        return self.jobspec["version"]

    def getattr(self, key: str) -> Any:
        """The value that ``setattr`` sets. Raises ``KeyError`` if there is none."""
        value = get_treedict(self.jobspec, self._full_key(key), _MISSING)
        if value is _MISSING:
            raise KeyError(key)
        return value

    def setattr(self, key: str, val: Any) -> None:
        """Set a dotted key under ``attributes``, in ``system`` unless it says ``user``."""
        set_treedict(self.jobspec, self._full_key(key), val)

    def setattr_shell_option(self, key: str, val: Any) -> None:
        self.setattr(f"system.shell.options.{key}", val)

    @staticmethod
    def _full_key(key: str) -> str:
        if key.startswith("attributes."):
            return key
        explicit = key.partition(".")[0] in ("system", "user", "")
        return f"attributes.{key.lstrip('.')}" if explicit else f"attributes.system.{key}"

    def _system(self, key: str) -> Any:
        return get_treedict(self.jobspec, f"attributes.system.{key}")

    @property
    def duration(self) -> Any:
        """The time limit in seconds, or 0 for none. Set it from text or a timedelta too."""
        return self._system("duration")

    @duration.setter
    def duration(self, value: Any) -> None:
        if isinstance(value, str):
            value = parse_fsd(value)
        elif hasattr(value, "total_seconds"):
            value = value.total_seconds()
        if not isinstance(value, (int, float)):
            raise TypeError("a duration must be a number, a string or a timedelta")
        if not value >= 0:
            raise ValueError("a duration must not be negative")
        self.setattr("duration", 0.0 if math.isinf(value) else float(value))

    @property
    def queue(self) -> Any:
        return self._system("queue")

    @queue.setter
    def queue(self, value: str) -> None:
        if not isinstance(value, str):
            raise TypeError("the queue must be a string")
        self.setattr("queue", value)

    @property
    def cwd(self) -> Any:
        return self._system("cwd")

    @cwd.setter
    def cwd(self, value: Path) -> None:
        if not isinstance(value, (str, os.PathLike)):
            raise ValueError("cwd must be a string or a Path")
        self.setattr("cwd", _path(value))

    @property
    def environment(self) -> Any:
        return self._system("environment")

    @environment.setter
    def environment(self, value: Mapping[str, Any]) -> None:
        if not isinstance(value, Mapping):
            raise ValueError("the environment must be a mapping")
        self.setattr("environment", dict(value))

    @property
    def unbuffered(self) -> bool:
        """Whether output is passed on as it comes, and not a line at a time."""
        return bool(self._system("shell.options.output.stdout.buffer.type") == "none")

    @unbuffered.setter
    def unbuffered(self, value: bool) -> None:
        for stream in ("stdout", "stderr"):
            if value:
                self.setattr_shell_option(f"output.{stream}.buffer.type", "none")
            else:
                (self._system(f"shell.options.output.{stream}") or {}).pop("buffer", None)

    def add_file(
        self,
        path: str,
        data: str | Mapping[str, Any],
        perms: int | None = None,
        encoding: str | None = None,
    ) -> None:
        """Have a file named ``path`` made in the job's temporary directory (RFC 37).

        ``data`` is a mapping, to be written as JSON; or the content, if it has a newline or an
        ``encoding`` is given; or else the name of a file to copy.
        """
        if not isinstance(data, (str, Mapping)):
            raise TypeError("a file's data must be a string or a mapping")
        usual, entry = 0o600, {"data": data}
        if isinstance(data, str) and (encoding or "\n" in data):
            entry["encoding"] = encoding or "utf-8"
        elif isinstance(data, str):
            from binascii import b2a_base64

            with open(data, "rb") as file:
                usual = stat.S_IMODE(os.fstat(file.fileno()).st_mode)
                entry = {"data": b2a_base64(file.read(), newline=False).decode()}
            entry["encoding"] = "base64"
        files = self.attributes.setdefault("system", {}).setdefault("files", {})
        files[path] = {"mode": stat.S_IFREG | (usual if perms is None else perms), **entry}

    def resource_walk(self) -> Iterator[tuple[Table | None, Table, int]]:
        """Each resource, depth first: its parent, itself, and how many there are in all."""
        stack: list[tuple[Table | None, Table, int]] = [(None, r, 1) for r in self.resources[::-1]]
        while stack:
            parent, resource, outer = stack.pop()
            count = resource["count"]
            total = outer * (count["min"] if isinstance(count, Mapping) else count)
            yield parent, resource, total
            stack += [(resource, child, total) for child in resource.get("with", [])[::-1]]

    def resource_counts(self) -> dict[str, int]:
        """How many of each type of resource the job asks for."""
        counts: dict[str, int] = defaultdict(int)
        for _, resource, total in self.resource_walk():
            counts[resource["type"]] += total
        return counts

    def dumps(self, **kwargs: Any) -> str:
        """The jobspec as JSON. The arguments are those of ``json.dumps``."""
        return json.dumps(self.jobspec, **kwargs)

    def __iter__(self) -> Iterator[Table]:
        return (resource for _, resource, _ in self.resource_walk())

    def __str__(self) -> str:
        return str(self.jobspec)

    def __repr__(self) -> str:
        rest = f"attributes={self.attributes!r}, version={self.version}"
        return f"{type(self).__name__}({self.resources!r}, {self.tasks!r}, {rest})"
