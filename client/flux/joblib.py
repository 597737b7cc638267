"""Importing this gives joblib, and so scikit-learn, the backend ``flux``.

    with joblib.parallel_config(backend="flux"):
        search.fit(X, y)

``parallel_config`` also takes ``executor=``. Without it, the backend makes one for the program.
"""

import math
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from typing import Any

import joblib
from joblib.parallel import AutoBatchingMixin, ParallelBackendBase

from flux.functions._executor import FunctionExecutor
from flux.functions._outcomes import CallFuture

__all__ = ["FluxBackend"]


@cache
def _default_executor() -> FunctionExecutor:
    return FunctionExecutor()


class FluxBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    supports_retrieve_callback = True
    default_n_jobs = -1

    def __init__(self, executor: FunctionExecutor | None = None, **options: Any) -> None:
        super().__init__(**options)
        self._given = executor
        self._futures: set[CallFuture[Any]] = set()
        # joblib submits twice ``n_jobs`` batches ahead. To keep to ``n_jobs``, each call has a
        # *gate* among its arguments: a future that we complete when the call may run.
        self._limit = math.inf
        self._held: deque[tuple[CallFuture[Any], Future[None]]] = deque()
        self._admitted: set[CallFuture[Any]] = set()
        self._lock = threading.RLock()

    @property
    def _executor(self) -> FunctionExecutor:
        return self._given or _default_executor()

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 has no meaning")
        if n_jobs is not None and n_jobs > 0:
            return n_jobs
        # If the answer were 1, joblib would run the calls here, perhaps on a login node.
        return max(2, self._executor._max_workers + 1 + (n_jobs or -1))

    def configure(self, n_jobs: int | None = 1, parallel: Any = None, **_: Any) -> int:
        self.parallel = parallel
        count = self.effective_n_jobs(n_jobs)
        self._limit = math.inf if n_jobs in (None, -1) else count
        return count

    def submit(
        self, func: Callable[[], Any], callback: Callable[[Future[Any]], None] | None = None
    ) -> Future[Any]:
        gate: Future[None] = Future()
        future = self._executor.submit(lambda batch, _: batch(), func, gate)
        with self._lock:
            self._futures.add(future)
            self._held.append((future, gate))
            self._open_gates()
        future.add_done_callback(self._finished)
        if callback:
            future.add_done_callback(callback)
        return future

    def _finished(self, future: Future[Any]) -> None:
        with self._lock:
            self._futures -= {future}
            self._admitted -= {future}
            self._open_gates()

    def _open_gates(self) -> None:
        while self._held and len(self._admitted) < self._limit:
            future, gate = self._held.popleft()
            if not future.done():
                self._admitted.add(future)
                gate.set_result(None)

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        for future in list(self._futures):
            future.cancel(force=True)

    def terminate(self) -> None:
        self.reset_batch_stats()


joblib.register_parallel_backend("flux", FluxBackend)
