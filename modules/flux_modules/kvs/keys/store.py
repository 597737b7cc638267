"""From a user's namespace and key to a stored key, through links. Storage thread only."""

import errno
from itertools import accumulate

from flux_common.errors import plain
from flux_common.protocol.kvs import PRIMARY_NAMESPACE
from flux_modules.kvs.keys import stored_keys
from flux_modules.kvs.keys.tree import Tree
from flux_modules.kvs.storage.database import Database

_MAX_LINKS = 10


class Names:
    def __init__(self, database: Database, tree: Tree) -> None:
        self._database = database
        self._tree = tree

    def _find_root(self, namespace: str) -> str | None:
        if root := stored_keys.builtin_root(namespace):
            return root
        stored_keys.check_name(namespace, "namespace")
        number = self._database.value("SELECT number FROM namespaces WHERE name = ?", namespace)
        return str(number) if number else None

    def root(self, namespace: str) -> str:
        if root := self._find_root(namespace):
            return root
        raise OSError(errno.ENOTSUP, f"there is no KVS namespace {namespace}")

    def resolve(self, root: str, name: str, follow: bool) -> str:
        """Links on the way are followed, and one at the end too if ``follow``."""
        key = stored_keys.join(root, name)
        for _ in range(_MAX_LINKS + 1):
            path = list(accumulate(key.split("."), lambda above, part: f"{above}.{part}"))
            if not (found := self._tree.link_among(path if follow else path[:-1])):
                return key
            link, target = found
            root = self.root(target.namespace) if target.namespace else stored_keys.root_of(link)
            key = stored_keys.join(root, target.key) + key.removeprefix(link)
        raise plain(errno.ELOOP)

    def namespaces(self) -> list[str]:
        rows = self._database.execute("SELECT name FROM namespaces ORDER BY number")
        return [*(name for (name,) in rows), PRIMARY_NAMESPACE]

    def create(self, namespace: str) -> None:
        if not namespace:
            raise plain(errno.EINVAL)
        if self._find_root(namespace):
            raise plain(errno.EEXIST)
        self._database.execute("INSERT INTO namespaces (name) VALUES (?)", (namespace,))

    def remove(self, namespace: str) -> int:
        """Returns the new version."""
        if stored_keys.builtin_root(namespace):
            raise OSError(errno.ENOTSUP, "that namespace cannot be removed")
        if root := self._find_root(namespace):
            self._database.execute("DELETE FROM namespaces WHERE name = ?", (namespace,))
            self._tree.erase(root)
            self._tree.tick()
        return self._tree.version
