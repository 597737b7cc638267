"""The key-value store: a tree of dotted keys, with atomic commits that each get the next version.

Where no namespace is given, it is that of ``FLUX_KVS_NAMESPACE``, which a job's tasks have set to
the job's own, and otherwise the primary one. In the source, read ``_requests.py`` first.
"""

import sys

from flux.kvs._changes import KVSChange
from flux.kvs._directory import KVSDir, exists, get, get_dir, get_key_direct, isdir, join, walk
from flux.kvs._requests import namespace_create, namespace_list, namespace_remove
from flux.kvs._transaction import (
    KVSTxn,
    commit,
    commit_async,
    put,
    put_mkdir,
    put_symlink,
    put_unlink,
)
from flux.kvs._watch import KVSWatchFuture, get_version, kvs_watch_async, wait_version, watch

__all__ = [
    "KVSChange",
    "KVSDir",
    "KVSTxn",
    "KVSWatchFuture",
    "commit",
    "commit_async",
    "exists",
    "get",
    "get_dir",
    "get_key_direct",
    "get_version",
    "isdir",
    "join",
    "kvs_watch_async",
    "namespace_create",
    "namespace_list",
    "namespace_remove",
    "put",
    "put_mkdir",
    "put_symlink",
    "put_unlink",
    "wait_version",
    "walk",
    "watch",
]

# Pickles of release 0.1 look for the namespace functions in this module.
sys.modules[f"{__name__}._namespace"] = sys.modules[__name__]
