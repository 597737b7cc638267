"""The part of a launch that touches the user's paths. It may hang, so it posts to the loop."""

import errno
import os
import stat
import syslog
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from flux_common.errors import describe
from flux_common.formats.idset import IDset
from flux_common.formats.jobspec.program import Destination
from flux_common.protocol.launcher import Launch
from flux_launcher.environment import Environment
from flux_launcher.launch import missing_program, staging
from flux_launcher.launch.task_context import Setting
from flux_launcher.state import Node
from flux_launcher.streams.output import STREAMS, Pipe
from flux_launcher.system import spawn, terminal

_FALLBACK_DIRECTORY = "/tmp"
_LIBRARY_SECONDS = 10.0
_NO_FILES: list[int | None] = [None, None]


@dataclass(slots=True, eq=False)
class Task:
    local_id: int
    rank: int
    pid: int = 0
    exits_before: int = 0
    stdin: int | None = None
    pipes: tuple[Pipe, ...] = ()
    pmi: int | None = None
    status: int | None = None
    #: Whether the loop has taken on its output and its PMI, or has closed them.
    connected: bool = False


class StartError(Exception):
    def __init__(self, note: str, exit_code: int = 1) -> None:
        self.note = note
        self.exit_code = exit_code


class Starter:
    #: Set by the loop. The thread starts no task, and changes no output file, once it sees this.
    given_up = False
    #: The thread's id, which it sets before it looks at ``given_up``: one sees the other.
    spawning = 0
    #: What the thread is doing, and with which path.
    step = ("waiting for its turn", "")

    def __init__(self, node: Node, launch: Launch, setting: Setting) -> None:
        #: The output files that are open, by path.
        self.files: dict[str, int] = {}
        #: For the job's output, with their syslog levels.
        self.messages: list[tuple[int, str]] = []
        self._node = node
        self._launch = launch
        self._setting = setting
        self._cwd = launch.program.cwd

    def prepare(self) -> None:
        """All that comes before the first task and needs no descriptor. Raises ``StartError``."""
        self._check_directory()
        if self._setting.tmpdir:
            self._prepare_tmpdir(self._setting.tmpdir)
        if self._launch.program.pmi and (building := self._node.pmi_library.building):
            self.step = ("waiting for the PMI library", self._node.pmi_library.path)
            building.wait(_LIBRARY_SECONDS)
        self._first_command = self._command(0)
        self.step = Starter.step

    def run(self, on_task: Callable[[Task], None]) -> None:
        """Start the tasks one by one. Raises ``StartError``."""
        launch, program = self._launch, self._launch.program
        to_files = program.stdout.path or program.stderr.path
        for local_id, rank in enumerate(launch.task_ranks):
            files = (
                [self._output(stream, local_id) for stream in STREAMS] if to_files else _NO_FILES
            )
            stdin = self._input(local_id) if program.stdin_path else None
            try:
                start = partial(self._start, Task(local_id, rank), stdin, files)
                if task := self._node.limits.with_descriptors(start, self._await_descriptors):
                    on_task(task)
                else:
                    return
            except OSError as error:
                name = self._setting.render(program.command[0], local_id)
                problem = f"{name}: {describe(error)}"
                if error.errno == errno.ENOENT:
                    found = self.step[1] if self.step[0] == "starting" else None
                    problem += missing_program.hint(name, found, self._cwd)
                if error.errno == errno.EACCES and (program.oom_adjustment or 0) < 0:
                    problem += " (a negative oom.adjust takes privilege)"
                code = {errno.ENOENT: 127, errno.EACCES: 126}.get(error.errno or 0, 1)
                where = f"task {rank} (host {self._node.attrs['hostname']}): "
                where = "" if launch.jobid is None else where
                raise StartError(f"{where}start failed: {problem}", code) from None
            finally:
                if stdin is not None:
                    os.close(stdin)

    def _await_descriptors(self) -> bool:
        """Whether to."""
        self.step = ("waiting for file descriptors", "")
        return not self.given_up

    def _check_directory(self) -> None:
        self.step = ("looking for the working directory", self._cwd)
        try:
            # Only stat tells why, and it costs several times as much.
            if self._cwd and not os.access(f"{self._cwd}/.", os.F_OK):
                os.stat(f"{self._cwd}/.")
        except OSError as error:
            host = self._node.attrs["hostname"]
            problem = f"host {host}: Could not change dir to {self._cwd}: {error.strerror}"
            problem += f". Going to {_FALLBACK_DIRECTORY} instead"
            self.messages.append((syslog.LOG_ERR, problem))
            self._cwd = _FALLBACK_DIRECTORY

    def _prepare_tmpdir(self, tmpdir: str) -> None:
        program = self._launch.program
        try:
            self.step = ("making the temporary directory", tmpdir)
            self._node.tmpdirs.make(tmpdir)
            if program.files:
                self.step = ("writing the job's files to", tmpdir)
                write = partial(staging.write_files, program.files, tmpdir)
                self._node.limits.with_descriptors(write, lambda: not self.given_up)
            if (wanted := program.stage_in) and not (wanted.first_node_only and self._launch.node):
                directory = os.path.join(self._cwd, wanted.destination or tmpdir)
                self.step = ("staging archives in to", directory)
                staging.extract_archives(self._node, wanted, directory)
        except OSError as error:
            raise StartError(f"error {' '.join(self.step)}: {error.strerror}") from None

    def _output(self, stream: str, local_id: int) -> int | None:
        launch, destination = self._launch, getattr(self._launch.program, stream)
        if not destination.path or (destination.shared and launch.node) or self.given_up:
            return None
        path = self._setting.render(destination.path, local_id)
        if path not in self.files:
            # Always O_APPEND, so that jobs and tasks with one file do not write over each other.
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
            self.files[path] = self._open(path, flags, "output")
            if not (launch.program.append or launch.attempt):
                self._empty(path)
        return self.files[path]

    def _empty(self, path: str) -> None:
        """Not by O_TRUNC: if the open hung and we were cancelled, the file may be another job's."""
        try:
            found = os.fstat(file := self.files[path])
            if stat.S_ISREG(found.st_mode) and not self.given_up:
                if found.st_size:
                    os.ftruncate(file, 0)
                else:
                    os.utime(file)  # As O_TRUNC does, and make relies on.
        except OSError as error:
            raise StartError(f"error opening output file {path!r}: {error.strerror}") from None

    def _input(self, local_id: int) -> int:
        path = self._setting.render(self._launch.program.stdin_path, local_id)
        return self._open(path, os.O_RDONLY, "input")

    def _open(self, path: str, flags: int, purpose: str) -> int:
        def open_it() -> int:
            self.step = (f"opening the {purpose} file", os.path.join(self._cwd, path))
            return os.open(self.step[1], flags | os.O_NOCTTY, 0o666)

        try:
            return self._node.limits.with_descriptors(open_it, self._await_descriptors)
        except OSError as error:
            raise StartError(f"error opening {purpose} file {path!r}: {error.strerror}") from None

    def _looking_at(self, path: str) -> None:
        self.step = ("looking for the program at", path)

    def _command(self, local_id: int) -> tuple[list[str], Environment, list[int]]:
        """A task's words, environment and CPUs."""
        setting = self._setting
        argv = [setting.render(word, local_id) for word in self._launch.program.command]
        return argv, setting.environment(local_id), setting.cpus(local_id)

    def _start(self, task: Task, stdin: int | None, files: list[int | None]) -> Task | None:
        node, program = self._node, self._launch.program
        argv, environment, cpus = (
            self._command(task.local_id) if task.local_id else self._first_command
        )
        path = spawn.find_program(argv[0], environment.search_path, self._cwd, self._looking_at)
        self.spawning = threading.get_native_id()
        if self.given_up:
            return None
        self.step = ("starting", path)
        ours: list[int] = []
        theirs: list[int] = []
        bound = False
        try:
            descriptors = self._connect(task, stdin, files, ours, theirs)
            preparations = node.limits.changes(program.rlimits)
            if task.pipes[0].terminal:
                preparations += (terminal.take_control,)
            if program.oom_adjustment is not None:
                preparations = (partial(_adjust_oom, program.oom_adjustment), *preparations)
            bound = self._bind(task, cpus)
            task.exits_before = node.children.exits
            task.pid = spawn.spawn(path, argv, environment, self._cwd, descriptors, preparations)
            node.tripwires.task_started(task.pid)
        except BaseException:
            theirs += ours
            raise
        finally:
            if bound:
                os.sched_setaffinity(0, node.all_cpus)
            for descriptor in theirs:
                os.close(descriptor)
        if program.verbose:
            self.messages.append((syslog.LOG_DEBUG, f"task {task.rank} is {path}, pid {task.pid}"))
        return task

    def _connect(
        self,
        task: Task,
        stdin: int | None,
        files: list[int | None],
        ours: list[int],
        theirs: list[int],
    ) -> list[int]:
        """Give the task its streams, noting who keeps each end. Returns its descriptors."""

        def keep(our_end: int, their_end: int) -> int:
            ours.append(our_end)
            theirs.append(their_end)
            return our_end

        program, rank, bare = self._launch.program, task.rank, self._launch.jobid is None
        out, err = program.stdout, program.stderr
        if program.pty_ranks and (program.pty_ranks == "all" or rank in IDset(program.pty_ranks)):
            master = keep(*terminal.open_pair())
            descriptors = [theirs[0] if stdin is None else stdin, theirs[0], theirs[0]]
            if stdin is None:
                ours.append(os.dup(master))
                task.stdin = ours[-1]
            watched = program.interactive and not rank
            out, file = (Destination(), None) if watched else (out, files[0])
            out = out._replace(by_line=out.by_line and self._launch.ntasks > 1)
            task.pipes = (Pipe(master, "stdout", rank, out, file, bool(out.path), terminal=True),)
        else:
            if stdin is None:
                task.stdin = keep(*os.pipe()[::-1])
            task.pipes = (
                Pipe(keep(*os.pipe()), "stdout", rank, out, files[0], bare or bool(out.path)),
                Pipe(keep(*os.pipe()), "stderr", rank, err, files[1], bare or bool(err.path)),
            )
            descriptors = theirs[:] if stdin is None else [stdin, *theirs]
        if program.pmi:
            task.pmi = keep(*spawn.socket_pair())
            descriptors.append(theirs[-1])
        return descriptors

    def _bind(self, task: Task, cpus: list[int]) -> bool:
        """Move this thread to the task's CPUs, which the task inherits. False if it need not."""
        binding = self._launch.program.cpus
        if binding.verbose:
            message = f"cpu-affinity: task {task.rank}: cpus: {IDset(cpus)}"
            self.messages.append((syslog.LOG_NOTICE, message))
        if cpus is self._node.all_cpus or binding.dry_run:
            return False
        try:
            os.sched_setaffinity(0, cpus)
        except OSError:
            raise StartError(f"task {task.rank} cannot run on the CPUs {IDset(cpus)}") from None
        return True


def _adjust_oom(adjustment: int) -> None:
    with open("/proc/self/oom_score_adj", "w") as score:
        score.write(str(adjustment))
