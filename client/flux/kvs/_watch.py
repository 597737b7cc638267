"""Versions, and watching a key from one."""

import errno
from collections.abc import Iterator
from typing import Any

from flux.core.handle import Flux
from flux.kvs._changes import ChangeDecoder, KVSChange, namespace_or_default
from flux.kvs._requests import ChangeStream
from flux_common.errors import plain


def get_version(flux_handle: Flux, namespace: str | None = None) -> int:
    """The version of the latest commit. All namespaces share one count."""
    return wait_version(flux_handle, 0, namespace)


def wait_version(flux_handle: Flux, version: int, namespace: str | None = None) -> int:
    """Wait until the KVS has reached ``version``, and return the one that it has."""
    request = {"namespace": namespace_or_default(namespace), "at_least": version}
    return int(flux_handle.rpc("kvs.version", request).get()["version"])


def watch(
    flux_handle: Flux,
    key: str,
    from_version: int | None = None,
    namespace: str | None = None,
    appends: bool = False,
) -> Iterator[KVSChange]:
    """Each change to ``key`` after ``from_version``, once and in order, removals included.

    With no version, the present value comes first, if there is one. With ``appends``, an append
    brings only the new data. If the version is no longer held, this raises an ``OSError`` with
    ESTALE that names the oldest one. A watch of a job's key ends with the job.
    """
    decoder = ChangeDecoder(key, namespace, from_version, waitcreate=True, appends=appends)
    return ChangeStream(flux_handle, decoder).changes()


class KVSWatchFuture(ChangeStream):
    """A stream of a key's values. If the key is removed, it ends in ``FileNotFoundError``."""

    def __init__(self, flux_handle: Flux, decoder: ChangeDecoder, uniq: bool) -> None:
        #: The version of the value that ``get`` returned last.
        self.version: int | None = None
        self._uniq = uniq
        self._last_raw: bytes | None = None
        self._removed = False
        super().__init__(flux_handle, decoder)

    def _decode(self, payload: Any) -> list[Any]:
        results: list[Any] = []
        for change in [] if self._removed else self._decoder.feed(payload):
            if change.removed:
                self._removed = True
                self.cancel()
                return [*results, plain(errno.ENOENT)]
            if not (self._uniq and change.raw == self._last_raw):
                results.append(change)
            self._last_raw = change.raw
        return results

    def get(self, autoreset: bool = True) -> Any:
        """The next value, or None once the watch has been cancelled."""
        change: KVSChange | None = self._next(autoreset)
        if change is None:
            return None
        self.version = change.version
        return change.value


def kvs_watch_async(
    flux_handle: Flux,
    key: str,
    namespace: str | None = None,
    waitcreate: bool = False,
    uniq: bool = False,
    full: bool = False,
    from_version: int | None = None,
) -> KVSWatchFuture:
    """Watch a key's value: the present one and each later one, or those after ``from_version``.

    ``uniq`` skips a value that equals the last. Changes through a parent directory are always
    seen, so ``full`` makes no difference.
    """
    decoder = ChangeDecoder(key, namespace, from_version, waitcreate)
    return KVSWatchFuture(flux_handle, decoder, uniq)
