"""Runs Python functions across an instance, for ``flux.FunctionExecutor``.

A *call* is one function with its arguments, and is not a job. A *worker* is an ordinary job that
runs one call after another. Read ``_executor.py`` first: it hands calls to the thread in
``_dispatcher.py``, which asks ``_scheduler.py`` where each goes and ``_scaling.py`` how many
workers to have. Those two do no I/O. ``_worker.py`` is the other end.
"""

from typing import TYPE_CHECKING

from flux._lazy import lazy_attributes

if TYPE_CHECKING:
    from flux.functions._executor import FunctionExecutor as FunctionExecutor
    from flux.functions._outcomes import CallFuture as CallFuture
    from flux.functions._outcomes import RemoteTraceback as RemoteTraceback
    from flux.functions._outcomes import Status as Status
    from flux.functions._outcomes import TimeLimitExceeded as TimeLimitExceeded
    from flux.functions._outcomes import WorkerDied as WorkerDied
    from flux.functions._outcomes import WorkerStartError as WorkerStartError
    from flux.functions._outcomes import WorkerStatus as WorkerStatus
    from flux.functions._sharing import Shared as Shared
else:
    __getattr__, __dir__ = lazy_attributes(
        globals(),
        {
            "_executor": "FunctionExecutor",
            "_outcomes": "CallFuture RemoteTraceback Status TimeLimitExceeded WorkerDied "
            "WorkerStartError WorkerStatus",
            "_sharing": "Shared",
        },
    )
