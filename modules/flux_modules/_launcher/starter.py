"""The part of a launch that touches the user's paths. It may hang, so it posts to the loop."""

import errno
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from flux._errors import describe
from flux_modules._launcher import spawn
from flux_modules._launcher.node import Node
from flux_modules._launcher.output import STREAMS, Pipe
from flux_modules._launcher.protocol import Launch
from flux_modules._launcher.setting import Setting
from flux_modules._launcher.staging import write_files

_FALLBACK_DIRECTORY = "/tmp"


@dataclass(slots=True, eq=False)
class Task:
    local_id: int
    rank: int
    pid: int
    exits_before: int
    stdin: int | None
    pipes: list[Pipe]
    pmi: int | None
    status: int | None = None


class StartError(Exception):
    def __init__(self, note: str, exit_code: int = 1) -> None:
        self.note = note
        self.exit_code = exit_code


class Starter:
    def __init__(self, node: Node, launch: Launch, setting: Setting) -> None:
        #: Set by the loop. The thread starts no task after it has seen this.
        self.given_up = False
        #: Set by the thread before it looks at ``given_up``, so one of them sees the other.
        self.spawning = False
        #: The output files that are open, by path.
        self.files: dict[str, int] = {}
        self.warnings: list[str] = []
        self._node = node
        self._launch = launch
        self._setting = setting
        self._cwd = launch.program.cwd

    def run(self, on_task: Callable[[Task], None]) -> None:
        """Start the tasks one by one. Raises ``StartError``."""
        launch, host = self._launch, self._node.attrs["hostname"]
        self._prepare_directories(host)
        for local_id, rank in enumerate(launch.task_ranks):
            files = [self.file_for(stream, local_id) for stream in STREAMS]
            stdin = self._open_input(local_id)
            try:
                self.spawning = True
                if self.given_up:
                    return
                start = partial(self._start, local_id, rank, stdin, files)
                on_task(self._node.limits.with_descriptors(start, lambda: self.given_up))
            except OSError as error:
                problem = f"{launch.program.command[0]}: {describe(error)}"
                code = {errno.ENOENT: 127, errno.EACCES: 126}.get(error.errno or 0, 1)
                where = "" if launch.jobid is None else f"task {rank} (host {host}): "
                raise StartError(f"{where}start failed: {problem}", code) from None
            finally:
                if stdin is not None:
                    os.close(stdin)

    def file_for(self, stream: str, local_id: int) -> int | None:
        destination = getattr(self._launch.program, stream)
        if not destination.path or (destination.shared and self._launch.node):
            return None
        path = self._setting.render(destination.path, local_id)
        if path not in self.files:
            # Always O_APPEND, so that jobs and tasks with one file do not write over each other.
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
            flags |= 0 if self._launch.program.append else os.O_TRUNC
            self.files[path] = self._open(path, flags, "output")
        return self.files[path]

    def _prepare_directories(self, host: str) -> None:
        try:
            if self._setting.tmpdir:
                self._node.tmpdirs.make(self._setting.tmpdir)
                write_files(self._launch.program.files, self._setting.tmpdir)
        except OSError as error:
            raise StartError(f"cannot make a temporary directory: {describe(error)}") from None
        try:
            if self._cwd:
                os.stat(f"{self._cwd}/.")
        except OSError as error:
            problem = f"host {host}: Could not change dir to {self._cwd}: {error.strerror}"
            if self._launch.jobid is None:
                raise StartError(problem) from None
            self.warnings.append(f"{problem}. Going to {_FALLBACK_DIRECTORY} instead")
            self._cwd = _FALLBACK_DIRECTORY

    def _open(self, path: str, flags: int, purpose: str) -> int:
        opening = partial(os.open, os.path.join(self._cwd, path), flags, 0o666)
        try:
            return self._node.limits.with_descriptors(opening, lambda: self.given_up)
        except OSError as error:
            raise StartError(f"error opening {purpose} file {path!r}: {error.strerror}") from None

    def _open_input(self, local_id: int) -> int | None:
        if not (template := self._launch.program.stdin_path):
            return None
        return self._open(self._setting.render(template, local_id), os.O_RDONLY, "input")

    def _start(self, local_id: int, rank: int, stdin: int | None, files: list[int | None]) -> Task:
        launch, program, setting = self._launch, self._launch.program, self._setting
        environment, cwd = setting.environment(local_id), os.fsencode(self._cwd)
        argv = [os.fsencode(setting.render(word, local_id)) for word in program.command]
        path = spawn.find_program(argv[0], setting.search_path(environment), cwd)
        ours: list[int] = []
        theirs: list[int] = []
        try:
            if stdin is None:
                _extend(theirs, ours, os.pipe())
            for _ in STREAMS:
                _extend(ours, theirs, os.pipe())
            if program.pmi:
                _extend(ours, theirs, spawn.socket_pair())
            os.sched_setaffinity(0, setting.cpus(local_id))
            exits_before = self._node.children.exits
            descriptors = theirs if stdin is None else [stdin, *theirs]
            limits = self._node.limits.changes(program.rlimits)
            pid = spawn.spawn(path, argv, environment.values(), cwd, descriptors, limits)
        except OSError:
            theirs += ours
            raise
        finally:
            os.sched_setaffinity(0, self._node.all_cpus)
            for descriptor in theirs:
                os.close(descriptor)
        feed = ours.pop(0) if stdin is None else None
        pipes = [
            Pipe(descriptor, stream, rank, to, file, launch.jobid is None or bool(to.path))
            for descriptor, stream, to, file in zip(
                ours, STREAMS, (program.stdout, program.stderr), files, strict=False
            )
        ]
        pmi = ours[-1] if program.pmi else None
        return Task(local_id, rank, pid, exits_before, feed, pipes, pmi)


def _extend(first: list[int], second: list[int], ends: tuple[int, int]) -> None:
    first.append(ends[0])
    second.append(ends[1])
