"""Starts one process. Any of its paths may hang, so this is blocking work for the loop.

The quick way is libc's ``posix_spawn`` through ctypes, which releases the GIL while the child
gets to exec. It cannot set resource limits or a terminal, nor before glibc 2.29 the directory, and
setting them afterwards would race with the task. Only for one of those do we really fork.

The child inherits the CPU affinity of the calling thread.
"""

import ctypes
import errno
import os
import resource
import signal
import socket
import time
from collections.abc import Callable, Sequence
from functools import lru_cache

from flux_common.errors import plain
from flux_launcher.environment import CStrings, Environment, c_strings

#: What the child does before exec.
Preparations = tuple[Callable[[], None], ...]

#: Out of the way of scripts, which take 3 to 9 for their own files.
PMI_DESCRIPTOR = 17

_libc = ctypes.CDLL(None)
# These only fill in a structure, which takes less time than handing the GIL over.
_quick = ctypes.PyDLL(None, use_errno=True)
_CAN_CHDIR = hasattr(_libc, "posix_spawn_file_actions_addchdir_np")
_CAN_CLOSE = hasattr(_libc, "posix_spawn_file_actions_addclosefrom_np")
# Roomier than libc's opaque types on any platform.
_Opaque = ctypes.c_uint64 * 128
_SETPGROUP, _SETSIGDEF, _SETSIGMASK = 0x02, 0x04, 0x08
_AF_UNIX, _STREAM_CLOEXEC = int(socket.AF_UNIX), socket.SOCK_STREAM | socket.SOCK_CLOEXEC
_IGNORED_SIGNALS = [n for n in signal.valid_signals() if signal.getsignal(n) == signal.SIG_IGN]
_BUSY_SECONDS = 0.2


def _attributes() -> "ctypes.Array[ctypes.c_uint64]":
    """A process group of its own, nothing blocked, and nothing ignored (as Python does SIGPIPE)."""
    attributes, nothing, everything = _Opaque(), _Opaque(), _Opaque()
    _quick.sigfillset(everything)
    _quick.posix_spawnattr_init(attributes)
    _quick.posix_spawnattr_setsigmask(attributes, nothing)
    _quick.posix_spawnattr_setsigdefault(attributes, everything)
    _quick.posix_spawnattr_setflags(attributes, _SETPGROUP | _SETSIGDEF | _SETSIGMASK)
    return attributes


_ATTRIBUTES = _attributes()


def socket_pair() -> tuple[int, int]:
    """Bare descriptors: the ``socket`` module's objects cost ten times as much."""
    ends = (ctypes.c_int * 2)()
    if _quick.socketpair(_AF_UNIX, _STREAM_CLOEXEC, 0, ends):
        raise plain(ctypes.get_errno())
    return ends[0], ends[1]


def find_program(name: str, search_path: str, cwd: str, trying: Callable[[str], None]) -> str:
    """Look through the job's PATH, not ours."""
    if "/" in name:
        return name
    problem = errno.ENOENT
    for directory in search_path.split(":") if name else ():
        if not directory.startswith("/"):
            directory = os.path.abspath(os.path.join(cwd, directory))
        trying(candidate := f"{directory}/{name}")
        if os.access(candidate, os.F_OK) and not os.path.isdir(candidate):
            if os.access(candidate, os.X_OK):
                return candidate
            problem = errno.EACCES
    raise plain(problem)


def spawn(
    path: str,
    argv: list[str],
    environment: Environment,
    cwd: str,
    descriptors: Sequence[int],
    preparations: Preparations = (),
) -> int:
    """Run a program with ``descriptors`` as its 0, 1, 2 and maybe PMI's. Returns its pid."""
    start = _fork if preparations or (cwd and not _CAN_CHDIR) else _posix_spawn
    program, words = os.fsencode(path), _arguments(*argv)
    rest = environment.pointers, cwd, descriptors, preparations
    try:
        return start(program, words, *rest)
    except OSError as error:
        if error.errno == errno.ENOEXEC:
            # A script with no #! line, which shells and execvp also hand to sh.
            return start(b"/bin/sh", _arguments("sh", path, *argv[1:]), *rest)
        if error.errno != errno.ETXTBSY:
            raise
    # We may just have written it, while another thread's child held a copy of the descriptor.
    time.sleep(_BUSY_SECONDS)
    return start(program, words, *rest)


@lru_cache(maxsize=4)
def _arguments(*words: str) -> CStrings:
    return c_strings([os.fsencode(word) for word in words])


class _FileActions:
    def __init__(self, descriptors: tuple[int, ...], cwd: str) -> None:
        self.opaque = actions = _Opaque()
        _quick.posix_spawn_file_actions_init(actions)
        for number, descriptor in enumerate(descriptors):
            _quick.posix_spawn_file_actions_adddup2(actions, descriptor, number)
        if _CAN_CLOSE:
            # Before anything that can hang, lest the child keep other jobs' pipes open.
            _quick.posix_spawn_file_actions_addclosefrom_np(actions, len(descriptors))
        if len(descriptors) > 3:
            _quick.posix_spawn_file_actions_adddup2(actions, 3, PMI_DESCRIPTOR)
            _quick.posix_spawn_file_actions_addclose(actions, 3)
        if cwd:
            _quick.posix_spawn_file_actions_addchdir_np(actions, os.fsencode(cwd))

    def __del__(self) -> None:
        _quick.posix_spawn_file_actions_destroy(self.opaque)


# In a stream of jobs, the same numbers come round again and again.
_file_actions = lru_cache(maxsize=64)(_FileActions)


def _posix_spawn(
    path: bytes,
    argv: CStrings,
    environment: bytes,
    cwd: str,
    descriptors: Sequence[int],
    _: Preparations,
) -> int:
    actions, pid = _file_actions(tuple(descriptors), cwd), (ctypes.c_int * 1)()
    problem = _libc.posix_spawn(pid, path, actions.opaque, _ATTRIBUTES, argv, environment)
    if problem:
        raise plain(problem)
    return int(pid[0])


def _fork(
    path: bytes,
    argv: CStrings,
    environment: bytes,
    cwd: str,
    descriptors: Sequence[int],
    preparations: Preparations,
) -> int:
    reader, writer = os.pipe()
    try:
        pid = os.fork()
        if not pid:
            try:
                signal.pthread_sigmask(signal.SIG_SETMASK, ())
                for ignored in _IGNORED_SIGNALS:
                    signal.signal(ignored, signal.SIG_DFL)
                for number, descriptor in enumerate(descriptors):
                    os.dup2(descriptor, number)
                writer = os.dup2(writer, len(descriptors), inheritable=False)
                os.closerange(writer + 1, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
                if len(descriptors) > 3:
                    os.dup2(3, PMI_DESCRIPTOR)
                    os.close(3)
                if cwd:
                    os.chdir(cwd)
                for prepare in preparations:
                    prepare()
                if os.getpgrp() != os.getpid():
                    os.setpgid(0, 0)
                _quick.execve(path, argv, environment)
                raise plain(ctypes.get_errno())
            except Exception as error:
                os.write(writer, bytes([getattr(error, "errno", None) or errno.EINVAL]))
            finally:
                os._exit(127)
    except OSError:
        os.close(reader)
        raise
    finally:
        os.close(writer)
    with open(reader, "rb") as outcome:
        if problem := outcome.read(1):
            raise plain(problem[0])
    return pid
