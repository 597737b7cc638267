"""Values that are sent to each node once, and that the node's workers map from one file."""

import fcntl
import itertools
import mmap
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Generic, TypeVar

from flux.functions._packing import unpack_parts

T = TypeVar("T")
#: Gives the part, the offset and the bytes of each piece of a blob.
Fetcher = Callable[[bytes, list[int]], Iterator[tuple[int, int, bytes]]]

_ALIGNMENT = 64


class Shared(Generic[T]):
    """What ``share`` returns. Wherever it is in a call, the worker finds the value in its place."""

    def __init__(self, key: bytes, sizes: list[int]) -> None:
        self._parcel = key, sizes

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, self._parcel


def _load(key: bytes, sizes: list[int]) -> Any:
    if NodeCache.current is None:
        raise RuntimeError("a shared value can be unpickled only by a worker of its executor")
    return NodeCache.current.load(key, sizes)


class NodeCache:
    """A folder that one executor's workers on a node have in common. The last one removes it."""

    current: "NodeCache | None" = None

    def __init__(self, folder: str, fetch: Fetcher) -> None:
        self._folder = folder
        self._fetch = fetch
        self._values: dict[bytes, Any] = {}
        # The lock is on the folder's own descriptor, so the folder may go before we have it.
        while True:
            with suppress(FileExistsError):
                os.mkdir(folder, 0o700)
            with suppress(FileNotFoundError):
                self._in_use = os.open(folder, os.O_RDONLY)
                fcntl.flock(self._in_use, fcntl.LOCK_SH)
                if os.fstat(self._in_use).st_nlink:
                    break
                os.close(self._in_use)

    def load(self, key: bytes, sizes: list[int]) -> Any:
        if key not in self._values:
            starts = [0, *itertools.accumulate(size + -size % _ALIGNMENT for size in sizes)]
            with open(self._download(key, sizes, starts), "rb") as file:
                whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            parts = [whole[at : at + size] for at, size in zip(starts, sizes, strict=False)]
            self._values[key] = unpack_parts(parts)
        return self._values[key]

    def _download(self, key: bytes, sizes: list[int], starts: list[int]) -> str:
        path = os.path.join(self._folder, key.hex())
        with open(f"{path}.lock", "wb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not os.path.exists(path):
                with open(f"{path}.partial", "wb") as file:
                    for part, offset, data in self._fetch(key, sizes):
                        file.seek(starts[part] + offset)
                        file.write(data)
                os.rename(file.name, path)
        return path

    def close(self) -> None:
        with suppress(BlockingIOError):
            fcntl.flock(self._in_use, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(self._folder, ignore_errors=True)
