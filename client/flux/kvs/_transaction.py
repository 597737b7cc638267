"""Writing: changes are collected, and then committed all together or not at all."""

import json
from typing import Any
from weakref import WeakKeyDictionary

from flux.core.handle import Flux
from flux.kvs._requests import CommitFuture, Operation, key_in
from flux_common.constants import FLUX_KVS_SYNC
from flux_common.protocol.kvs import Change, Target

_uncommitted: "WeakKeyDictionary[Flux, list[Operation]]" = WeakKeyDictionary()


def _encode(value: Any, raw: bool) -> bytes:
    if isinstance(value, (bytes, bytearray, memoryview)):
        return bytes(value)
    if raw and not isinstance(value, str):
        raise TypeError(f"a raw value must be bytes or str, not {type(value).__name__}")
    return (value if raw else json.dumps(value)).encode(errors="surrogateescape")


class KVSTxn:
    """Changes to keys under ``path``. As a context manager it commits at the end of the block,
    unless that ends in an exception."""

    def __init__(
        self, flux_handle: Flux | None = None, path: str = ".", namespace: str | None = None
    ) -> None:
        if flux_handle is None:
            raise ValueError("flux_handle must be a valid Flux object")
        self.fhdl = flux_handle
        self.path = path
        self.namespace = namespace
        self._operations: list[Operation] = []

    def put(self, key: str, value: Any, raw: bool = False) -> None:
        """Store ``value`` as JSON. Bytes, and text with ``raw``, are stored as they are."""
        self._add(key, Change.PUT, _encode(value, raw))

    def append(self, key: str, data: bytes | str) -> None:
        """Add ``data`` to the end of a value, which need not exist yet."""
        self._add(key, Change.APPEND, _encode(data, raw=True))

    def mkdir(self, key: str) -> None:
        """Make an empty directory, in the place of whatever is there."""
        self._add(key, Change.MKDIR)

    def unlink(self, key: str) -> None:
        """Remove a key, with all that is under it."""
        self._add(key, Change.UNLINK)

    def symlink(self, key: str, target: str) -> None:
        """Make ``key`` another name for ``target``, which is named from the root."""
        self._add(key, Change.LINK, Target("", target).encode())

    def clear(self) -> None:
        """Forget the changes that have not been committed."""
        self._operations.clear()

    def commit(self, flags: int = 0) -> int:
        """Apply the changes, and return the new version. ``FLUX_KVS_SYNC`` waits for the disk."""
        return int(self.commit_async(flags).get())

    def commit_async(self, flags: int = 0) -> CommitFuture:
        return self._send(flags, self.namespace)

    def _send(self, flags: int, namespace: str | None) -> CommitFuture:
        try:
            return CommitFuture(self.fhdl, self._operations, namespace, bool(flags & FLUX_KVS_SYNC))
        finally:
            self.clear()

    def _add(self, key: str, kind: Change, data: bytes = b"") -> None:
        self._operations.append(Operation(key_in(self.path, key), kind, data))

    def __enter__(self) -> "KVSTxn":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.commit()


def _transaction(flux_handle: Flux, given: KVSTxn | None) -> KVSTxn:
    """The functions below collect their changes for each handle, unless given a transaction."""
    if given is None:
        given = KVSTxn(flux_handle)
        given._operations = _uncommitted.setdefault(flux_handle, [])
    return given


def put(
    flux_handle: Flux, key: str, value: Any, _kvstxn: KVSTxn | None = None, raw: bool = False
) -> None:
    """Have the handle's next ``commit`` store ``value``. See ``KVSTxn.put``."""
    _transaction(flux_handle, _kvstxn).put(key, value, raw)


def put_mkdir(flux_handle: Flux, key: str, _kvstxn: KVSTxn | None = None) -> None:
    _transaction(flux_handle, _kvstxn).mkdir(key)


def put_unlink(flux_handle: Flux, key: str, _kvstxn: KVSTxn | None = None) -> None:
    _transaction(flux_handle, _kvstxn).unlink(key)


def put_symlink(flux_handle: Flux, key: str, target: str, _kvstxn: KVSTxn | None = None) -> None:
    _transaction(flux_handle, _kvstxn).symlink(key, target)


def commit_async(
    flux_handle: Flux, flags: int = 0, namespace: str | None = None, _kvstxn: KVSTxn | None = None
) -> CommitFuture:
    transaction = _transaction(flux_handle, _kvstxn)
    return transaction._send(flags, namespace or transaction.namespace)


def commit(
    flux_handle: Flux, flags: int = 0, namespace: str | None = None, _kvstxn: KVSTxn | None = None
) -> int:
    """Apply the handle's changes since its last commit, and return the new version."""
    return int(commit_async(flux_handle, flags, namespace, _kvstxn).get())
