"""Reading keys, and directories as mappings."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from flux.core.handle import Flux
from flux.kvs._changes import decode_value
from flux.kvs._requests import CommitFuture, key_in, kind_of, list_directory, read_value
from flux.kvs._transaction import KVSTxn
from flux_common.protocol.kvs import Change


class KVSDir(MutableMapping[str, Any]):
    """A directory, with the names that it had when this was made. Values are read when asked for.

    Assignments and deletions wait for ``commit``, or for the end of a ``with`` block. The
    directories that are reached through this one share its changes.
    """

    def __init__(
        self,
        flux_handle: Flux | None = None,
        path: str = ".",
        handle: None = None,
        namespace: str | None = None,
        _kvstxn: KVSTxn | None = None,
    ) -> None:
        self._transaction = _kvstxn or KVSTxn(flux_handle, namespace=namespace)
        self.fhdl = self._transaction.fhdl
        self.path = path
        self.namespace = namespace
        self._entries = list_directory(self.fhdl, path, namespace)

    def key_at(self, key: str) -> str:
        """The whole key of a name in this directory."""
        return key_in(self.path, key)

    def exists(self, name: str) -> bool:
        return exists(self.fhdl, self.key_at(name), self.namespace)

    def files(self) -> Iterator[str]:
        return (name for name, kind in self._entries.items() if kind != Change.MKDIR)

    def directories(self) -> Iterator[str]:
        return (name for name, kind in self._entries.items() if kind == Change.MKDIR)

    def list_all(self) -> tuple[list[str], list[str]]:
        """The names of the values and links, and those of the directories."""
        return list(self.files()), list(self.directories())

    def fill(self, contents: Mapping[str, Any]) -> None:
        """Store each item under its key, which may have dots, and commit."""
        self.update(contents)
        self.commit()

    def mkdir(self, key: str, contents: Mapping[str, Any] | None = None) -> None:
        """Make a directory, holding ``contents`` if they are given, and commit."""
        self._transaction.mkdir(self.key_at(key))
        self.fill({f"{key}.{name}": value for name, value in (contents or {}).items()})

    def commit(self, flags: int = 0) -> int:
        return self._transaction.commit(flags)

    def commit_async(self, flags: int = 0) -> CommitFuture:
        return self._transaction.commit_async(flags)

    def __getitem__(self, key: str) -> Any:
        try:
            return get(self.fhdl, self.key_at(key), self.namespace, self._transaction)
        except FileNotFoundError:
            raise KeyError(f"{key} not found under directory {self.path}") from None

    def __setitem__(self, key: str, value: Any) -> None:
        self._transaction.put(self.key_at(key), value)

    def __delitem__(self, key: str) -> None:
        self._transaction.unlink(self.key_at(key))

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and self.exists(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def clear(self) -> None:
        # The inherited method waits for the names to go, which they do only in a later commit.
        for name in self:
            del self[name]

    def __enter__(self) -> "KVSDir":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._transaction.__exit__(kind)


def get_key_direct(flux_handle: Flux, key: str, namespace: str | None = None) -> Any:
    """Like ``get``, but a directory raises ``IsADirectoryError``."""
    return decode_value(read_value(flux_handle, key, namespace))


def get(
    flux_handle: Flux, key: str, namespace: str | None = None, _kvstxn: KVSTxn | None = None
) -> Any:
    """A key's value, decoded from JSON if it is that, else text, else bytes. Or a ``KVSDir``."""
    try:
        return get_key_direct(flux_handle, key, namespace)
    except IsADirectoryError:
        return get_dir(flux_handle, key, namespace, _kvstxn)


def get_dir(
    flux_handle: Flux, key: str = ".", namespace: str | None = None, _kvstxn: KVSTxn | None = None
) -> KVSDir:
    return KVSDir(flux_handle, key, None, namespace, _kvstxn)


def exists(flux_handle: Flux, key: str, namespace: str | None = None) -> bool:
    return kind_of(flux_handle, key, namespace) is not None


def isdir(flux_handle: Flux, key: str, namespace: str | None = None) -> bool:
    return kind_of(flux_handle, key, namespace) == Change.MKDIR


def join(*args: str) -> str:
    """The key with these parts."""
    return ".".join(filter(None, args))


def walk(
    directory: KVSDir | str,
    topdown: bool = False,
    flux_handle: Flux | None = None,
    namespace: str | None = None,
) -> Iterator[tuple[str, Iterator[str], Iterator[str]]]:
    """Like ``os.walk``, with paths that are relative to ``directory``."""

    def visit(here: KVSDir, path: str) -> Iterator[tuple[str, Iterator[str], Iterator[str]]]:
        if topdown:
            yield path, here.directories(), here.files()
        for name in here.directories():
            inner = get_dir(here.fhdl, here.key_at(name), here.namespace)
            yield from visit(inner, join(path, name))
        if not topdown:
            yield path, here.directories(), here.files()

    if isinstance(directory, KVSDir):
        return visit(directory, "")
    if flux_handle is None:
        raise ValueError("walking a key needs flux_handle")
    return visit(get_dir(flux_handle, directory, namespace), "")
