"""The key-value store: a tree of dotted keys, with atomic commits that each get the next version.

Where no namespace is given, it is that of ``FLUX_KVS_NAMESPACE``, which a job's tasks have set to
the job's own, and otherwise the primary one. In the source, read ``_requests.py`` first.
"""

import sys
from typing import TYPE_CHECKING

from flux._lazy import lazy_attributes

if TYPE_CHECKING:
    from flux.kvs._changes import *
    from flux.kvs._directory import *
    from flux.kvs._requests import *
    from flux.kvs._transaction import *
    from flux.kvs._watch import *
else:
    __getattr__, __dir__ = lazy_attributes(
        globals(),
        {
            "_changes": "KVSChange",
            "_directory": "KVSDir exists get get_dir get_key_direct isdir join walk",
            "_requests": "namespace_create namespace_list namespace_remove",
            "_transaction": "KVSTxn commit commit_async put put_mkdir put_symlink put_unlink",
            "_watch": "KVSWatchFuture get_version kvs_watch_async wait_version watch",
        },
    )

# Pickles of release 0.1 look for the namespace functions in this module.
sys.modules[f"{__name__}._namespace"] = sys.modules[__name__]
