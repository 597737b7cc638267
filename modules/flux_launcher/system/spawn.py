"""Starts one process. Any of its paths may hang, so this is blocking work for the loop.

The quick way is libc's ``posix_spawn`` through ctypes, which releases the GIL while the child
gets to exec. It cannot set resource limits or a terminal, nor before glibc 2.29 the directory, and
setting them afterwards would race with the task. We really fork only for one of those.

The child inherits the CPU affinity of the calling thread.
"""

import ctypes
import errno
import os
import resource
import signal
import time
from functools import lru_cache

from flux_common.errors import plain
from flux_launcher.environment import CStrings, c_strings
from flux_launcher.seam import PMI_DESCRIPTOR, Callback, Exec

#: What the child does before exec.
Preparations = tuple[Callback, ...]

_libc = ctypes.CDLL(None)
# Calls through this one keep the GIL. They take less time than handing it over would.
_quick = ctypes.PyDLL(None, use_errno=True)
_CAN_CHDIR = hasattr(_libc, "posix_spawn_file_actions_addchdir_np")
_CAN_CLOSE = hasattr(_libc, "posix_spawn_file_actions_addclosefrom_np")
# This is roomier than libc's opaque types on any platform.
_Opaque = ctypes.c_uint64 * 128
_SETPGROUP, _SETSIGDEF, _SETSIGMASK = 0x02, 0x04, 0x08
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


def spawn(what: Exec, preparations: Preparations = ()) -> int:
    """Returns the new process's pid."""
    start = _fork if preparations or (what.cwd and not _CAN_CHDIR) else _posix_spawn
    try:
        return start(what, preparations)
    except OSError as error:
        if error.errno == errno.ENOEXEC:
            # It is a script with no #! line, which shells and execvp also hand to sh.
            argv = ["sh", what.path, *what.argv[1:]]
            return start(what._replace(path="/bin/sh", argv=argv), preparations)
        if error.errno != errno.ETXTBSY:
            raise
    # We may just have written it, while another thread's child held a copy of the descriptor.
    time.sleep(_BUSY_SECONDS)
    return start(what, preparations)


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
            # This comes before all that can hang, or the child would keep other jobs' pipes open.
            _quick.posix_spawn_file_actions_addclosefrom_np(actions, len(descriptors))
        if len(descriptors) > 3:
            _quick.posix_spawn_file_actions_adddup2(actions, 3, PMI_DESCRIPTOR)
            _quick.posix_spawn_file_actions_addclose(actions, 3)
        if cwd:
            _quick.posix_spawn_file_actions_addchdir_np(actions, os.fsencode(cwd))

    def __del__(self) -> None:
        _quick.posix_spawn_file_actions_destroy(self.opaque)


# In a stream of jobs, the same descriptors come round again and again.
_file_actions = lru_cache(maxsize=64)(_FileActions)


def _posix_spawn(what: Exec, _: Preparations) -> int:
    path, argv = os.fsencode(what.path), _arguments(*what.argv)
    actions, pid = _file_actions(tuple(what.descriptors), what.cwd), (ctypes.c_int * 1)()
    environment = what.environment.pointers
    if problem := _libc.posix_spawn(pid, path, actions.opaque, _ATTRIBUTES, argv, environment):
        raise plain(problem)
    return int(pid[0])


def _fork(what: Exec, preparations: Preparations) -> int:
    """The child tells of a failure by writing its errno to a pipe that exec would have closed."""
    path, argv, descriptors = os.fsencode(what.path), _arguments(*what.argv), what.descriptors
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
                if what.cwd:
                    os.chdir(what.cwd)
                for prepare in preparations:
                    prepare()
                if os.getpgrp() != os.getpid():
                    os.setpgid(0, 0)
                _quick.execve(path, argv, what.environment.pointers)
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
