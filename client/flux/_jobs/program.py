"""What a job runs and how: its command, and its shell options, checked once at submission."""

import resource
import signal
from functools import lru_cache
from typing import NamedTuple

from flux._jobs.fields import Fields, os_text
from flux._jobs.files import File, parse_files
from flux._wire import dumps, loads

# Options of flux-core's own shell that we lack. Any other unknown name may be for a site's
# plugin, which flux-core too would run the job without, so that earns only a warning.
_REFUSED = (
    *("coprocess", "hwloc", "initrc", "nosetpgrp", "oom", "pty", "stage-in"),
    *("stop-tasks-in-exec", "sysmon", "userrc"),
)
_KNOWN = {
    *("cpu-affinity", "env-expand", "exit-on-error", "exit-timeout", "gpu-affinity", "input"),
    *("mpi", "output", "per-resource", "pmi", "rlimit", "signal", "taskmap"),
}
_AFFINITIES = ("on", "off", "per-task")


class Destination(NamedTuple):
    """Where a standard stream goes: the KVS, or the file whose template is ``path``."""

    path: str = ""
    label: bool = False
    by_line: bool = False

    @property
    def shared(self) -> bool:
        """Whether every node means the same file, which only the first node then opens."""
        local_tags = ("{{node.", "{{task", "{{tmpdir")
        return bool(self.path) and not any(tag in self.path for tag in local_tags)


class Program(NamedTuple):
    command: list[str]
    name: str = ""
    cwd: str = ""
    stdin_path: str = ""
    stdout: Destination = Destination()
    stderr: Destination = Destination()
    append: bool = False
    cpu_affinity: str = "off"
    gpu_affinity: str = "off"
    pmi: bool = False
    #: Pairs of a ``resource.RLIMIT_*`` and its soft limit.
    rlimits: tuple[tuple[int, int], ...] = ()
    #: Pairs of a variable and its template.
    env_templates: tuple[tuple[str, str], ...] = ()
    files: tuple[File, ...] = ()

    def encode(self) -> bytes:
        return dumps(self)


@lru_cache(maxsize=16)
def decode_program(data: bytes) -> Program:
    program = Program(*loads(data))
    return program._replace(
        stdout=Destination(*program.stdout),
        stderr=Destination(*program.stderr),
        rlimits=tuple((kind, limit) for kind, limit in program.rlimits),
        files=tuple(File(*file) for file in program.files),
    )


class Conduct(NamedTuple):
    """The options that rank 0 acts on."""

    #: "slot", "node" or "core", and the tasks for each. Or "total", and the tasks in all.
    tasks_per: tuple[str, int]
    #: Tasks are dealt to the nodes this many at a time. Zero gives each node one block.
    stride: int
    exit_timeout: float
    exit_on_error: bool
    #: A signal, and how many seconds before the time limit it is sent.
    warning: tuple[int, float] | None
    #: For a job that is only simulated: its seconds, and its wait status.
    simulation: tuple[float, int] | None
    ignored_options: tuple[str, ...]


def parse_program(command: list[str], name: str, system: Fields, options: Fields) -> Program:
    for option in _REFUSED:
        if option in options.table:
            raise options.bad(option, "is not supported")
    output, stdin = options.within("output"), options.within("input").within("stdin")
    output.only("stdout", "stderr", "mode", "batch-timeout")
    stdout = _destination(output.within("stdout"), Destination(by_line=True))
    from_file = stdin.choice("type", "service", ("service", "file")) == "file"
    templates = options.within("env-expand")
    return Program(
        command,
        name,
        system.text("cwd"),
        stdin_path=os_text(stdin.get("path", str), "the input path") if from_file else "",
        stdout=stdout,
        stderr=_destination(output.within("stderr"), stdout._replace(by_line=False)),
        append=output.choice("mode", "truncate", ("truncate", "append")) == "append",
        cpu_affinity=options.choice("cpu-affinity", "on", _AFFINITIES),
        gpu_affinity=options.choice("gpu-affinity", "on", _AFFINITIES),
        pmi=options.choice("pmi", "simple", ("simple", "pmi1", "pmi2", "off", "none"))
        not in ("off", "none"),
        rlimits=_rlimits(options.within("rlimit")),
        env_templates=tuple((os_text(n, "a name"), templates.text(n)) for n in templates.table),
        files=parse_files(system),
    )


def _destination(stream: Fields, default: Destination) -> Destination:
    path = default.path
    if "type" in stream.table:
        to_file = stream.choice("type", "kvs", ("kvs", "file")) == "file"
        path = os_text(stream.get("path", str), "the output path") if to_file else ""
    buffering = stream.within("buffer").choice(
        "type", "line" if default.by_line else "none", ("line", "none")
    )
    label = stream.flag("label") if "label" in stream.table else default.label
    return Destination(path, label, buffering == "line")


def _rlimits(limits: Fields) -> tuple[tuple[int, int], ...]:
    pairs = []
    for name in limits.table:
        value = limits.get(name, int)
        if not hasattr(resource, f"RLIMIT_{name.upper()}") or not -1 <= value < 1 << 63:
            raise limits.bad(name, "is not a resource limit")
        pairs.append((getattr(resource, f"RLIMIT_{name.upper()}"), value))
    return tuple(pairs)


def parse_conduct(tasks_per: tuple[str, int], system: Fields, options: Fields) -> Conduct:
    if "per-resource" in options.table:
        per = options.within("per-resource")
        tasks_per = (per.choice("type", "", ("node", "core")), per.count("count", 1))
    never = options.table.get("exit-timeout") == "none"
    return Conduct(
        tasks_per,
        stride=_stride(options.within("taskmap")),
        exit_timeout=0.0 if never else options.seconds("exit-timeout", 30.0),
        exit_on_error=options.flag("exit-on-error"),
        warning=_warning(options.within("signal")) if "signal" in options.table else None,
        simulation=_simulation(system),
        ignored_options=tuple(ascii(name) for name in options.table if name not in _KNOWN),
    )


def _stride(taskmap: Fields) -> int:
    if taskmap.choice("scheme", "block", ("block", "cyclic")) == "block":
        return 0
    stride = str(taskmap.table.get("value", 1))
    if not stride.isdecimal() or not int(stride):
        raise taskmap.bad("value", "must be a whole number above zero")
    return int(stride)


def _warning(warning: Fields) -> tuple[int, float]:
    number = warning.get("signum", int, int(signal.SIGUSR1))
    if not 0 < number < signal.NSIG:
        raise warning.bad("signum", "is not a signal")
    return number, warning.seconds("timeleft", 60.0)


def _simulation(system: Fields) -> tuple[float, int] | None:
    if "test" not in system.within("exec").table:
        return None
    test = system.within("exec").within("test")
    test.only("run_duration", "wait_status")
    status = test.get("wait_status", int, 0)
    if not 0 <= status <= 0xFFFF:
        raise test.bad("wait_status", "is not a wait status")
    forever = test.table.get("run_duration") in ("inf", "infinity")
    seconds = test.seconds("run_duration", system.seconds("duration", 0.0))
    return float("inf") if forever else seconds, status
