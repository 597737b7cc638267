"""PMIx, which has no wire protocol to speak: we call the launcher's own library.

The structures and numbers are those of the PMIx standard, the same in every release from 2 on.
"""

import ctypes
import errno
import os
import shutil
from pathlib import Path

_LIBRARY = "libpmix.so.2"
_BOOL, _STRING = 1, 3
_GLOBAL = 3
_EVERY_RANK = 2**32 - 2


class _Process(ctypes.Structure):
    _fields_ = (("namespace", ctypes.c_char * 256), ("rank", ctypes.c_uint32))


class _Data(ctypes.Union):
    _fields_ = (
        ("flag", ctypes.c_bool),
        ("string", ctypes.c_char_p),
        ("uint32", ctypes.c_uint32),
        ("largest", ctypes.c_void_p * 3),
    )


class _Value(ctypes.Structure):
    _fields_ = (("type", ctypes.c_uint16), ("data", _Data))


class _Info(ctypes.Structure):
    _fields_ = (("key", ctypes.c_char * 512), ("flags", ctypes.c_uint32), ("value", _Value))


def _load() -> ctypes.CDLL:
    """The library that the user names, else the one installed with mpirun, else the system's."""
    candidates = [_LIBRARY]
    if mpirun := shutil.which("mpirun"):
        prefix = Path(mpirun).resolve().parent.parent
        candidates[:0] = [str(prefix / folder / _LIBRARY) for folder in ("lib", "lib64")]
    if named := os.environ.get("FLUX_PMIX_LIBRARY"):
        candidates = [named]
    for candidate in candidates:
        try:
            return ctypes.CDLL(candidate, ctypes.RTLD_GLOBAL)  # Its plugins need its symbols.
        except OSError as error:
            problem = error
    advice = f"set FLUX_PMIX_LIBRARY to the path of the launcher's {_LIBRARY}"
    raise OSError(errno.ENOENT, f"the launcher offers only PMIx, and {problem}: {advice}")


class PmixClient:
    method = "pmix"

    def __init__(self) -> None:
        self._library = _load()
        self._library.PMIx_Error_string.restype = ctypes.c_char_p
        self._me = _Process()
        self._call("Init", ctypes.byref(self._me), None, ctypes.c_size_t(0))
        self.rank: int = self._me.rank
        self.size: int = self._get(_EVERY_RANK, "pmix.job.size").uint32

    def begin(self) -> None:
        pass

    def put(self, key: str, value: str) -> None:
        text = _Value(_STRING, _Data(string=value.encode()))
        self._call("Put", _GLOBAL, key.encode(), ctypes.byref(text))

    def barrier(self) -> None:
        collect = _Info(b"pmix.collect", 0, _Value(_BOOL, _Data(flag=True)))
        self._call("Commit")
        self._call("Fence", None, ctypes.c_size_t(0), ctypes.byref(collect), ctypes.c_size_t(1))

    def get(self, rank: int, key: str) -> str:
        return str(self._get(rank, key).string.decode())

    def finalize(self) -> None:
        self._call("Finalize", None, ctypes.c_size_t(0))

    def _get(self, rank: int, key: str) -> _Data:
        owner, value = _Process(self._me.namespace, rank), ctypes.POINTER(_Value)()
        self._call(
            "Get", ctypes.byref(owner), key.encode(), None, ctypes.c_size_t(0), ctypes.byref(value)
        )
        data: _Data = value.contents.data
        return data

    def _call(self, name: str, *args: object) -> None:
        if status := getattr(self._library, f"PMIx_{name}")(*args):
            reason = self._library.PMIx_Error_string(status).decode()
            raise OSError(errno.EPROTO, f"PMIx_{name} failed: {reason}")
