"""A user's commit: checked on arrival, and applied by the storage thread."""

import errno
from typing import Any

from flux_common.errors import invalid
from flux_common.protocol.kvs import Change, Target
from flux_modules.kvs.keys import stored_keys
from flux_modules.kvs.storage.storage import Storage

_USER_CHANGES = set(Change) - {Change.JOBSPEC}


def parse(change: Any) -> tuple[str, Change, bytes]:
    match change:
        case [str(key), int(kind), bytes(data)] if kind in _USER_CHANGES:
            if kind == Change.LINK:
                for part in Target.decode(data):
                    stored_keys.check_name(part, "link's target")
            return key, Change(kind), data
    raise OSError(errno.EPROTO, "a change must be [key, kind, data]")


def commit(
    storage: Storage, namespace: str, changes: list[tuple[str, Change, bytes]]
) -> tuple[int, set[str]]:
    """Apply all of the changes or none. Returns the version, and the stored keys that changed."""
    root = storage.names.root(namespace)
    with storage.tree.commit() as touched:
        for name, kind, data in changes:
            key = _writable(storage, root, name)
            if kind in (Change.COPY, Change.MOVE):
                _transfer(storage, root, Target.decode(data), key, move=kind == Change.MOVE)
            else:
                storage.tree.apply(key, kind, data)
    return storage.tree.version, touched


def _transfer(storage: Storage, root: str, origin: Target, key: str, move: bool) -> None:
    root = storage.names.root(origin.namespace) if origin.namespace else root
    source = storage.names.resolve(root, origin.key, follow=False)
    if move and f"{key}.".startswith(f"{_writable(storage, root, origin.key)}."):
        raise invalid("a key cannot be moved into itself")
    storage.tree.copy(source, key, storage.jobs.whole_jobspec)
    # A source under the destination has been replaced already.
    if move and not source.startswith(f"{key}."):
        storage.tree.apply(source, Change.UNLINK, b"")


def _writable(storage: Storage, root: str, name: str) -> str:
    if (key := storage.names.resolve(root, name, follow=False)) == root:
        raise invalid("the root of a namespace cannot be written")
    storage.jobs.check_writable(key)
    return key
