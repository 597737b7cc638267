"""The program of a worker job.

The main thread runs the calls, so that they can use signals. A second thread takes orders, and a
third sends the results and the text that would otherwise wait behind a long call.
"""

import faulthandler
import importlib
import io
import os
import pickle
import queue
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from flux.functions import _packing
from flux.functions._sharing import NodeCache
from flux.functions._worker_link import Link, broker_folder
from flux_common.errors import describe
from flux_common.protocol import functions as protocol
from flux_common.protocol.messages import unreachable

_FLUSH_SECONDS = 0.02
_FLUSH_BYTES = 256 << 10
_MAX_TRACEBACK = 64 << 10
# How long the exit handlers and threads that calls have left behind may delay our exit.
_EXIT_SECONDS = 5.0


@dataclass(slots=True)
class _Function:
    parcel: protocol.Parcel
    loaded: Callable[..., Any] | None = None


class _Forwarded(io.RawIOBase):
    """Stands behind ``sys.stdout`` or ``sys.stderr``."""

    def __init__(self, descriptor: int, name: str, send: Callable[[str, bytes], None]) -> None:
        self.name = f"<{name}>"
        self._descriptor = descriptor
        self._stream = name
        self._send = send
        self._pid = os.getpid()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def write(self, data: Any) -> int:
        if os.getpid() != self._pid:  # A child of a call must not use our connection.
            return os.write(self._descriptor, data)
        piece = bytes(data[:_FLUSH_BYTES])
        self._send(self._stream, piece)
        return len(piece)


class Worker:
    def __init__(self, service: str, rank: int) -> None:
        self._link = Link(service, rank, self._end)
        folder, socket_name = broker_folder()
        self._cache = NodeCache(f"{folder}/{service}-{socket_name}", self._link.fetch)
        NodeCache.current = self._cache
        self._functions: dict[bytes, _Function] = {}
        #: What the initializer has set in the script's globals.
        self._initialized: dict[str, Any] = {}
        #: Work for the main thread. None tells it to exit.
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        #: The batches that are not finished. A recall empties them from the far end.
        self._batches: deque[deque[tuple[int, _Function, protocol.Parcel]]] = deque()
        self._outcomes: list[protocol.Outcome] = []
        self._seconds = 0.0
        self._unsent_bytes = 0
        self._printed: list[tuple[str, bytearray]] = []
        self._sending = threading.RLock()
        self._flush_soon = threading.Event()

    def run(self, number: int) -> None:
        self._streams = [
            io.TextIOWrapper(
                io.BufferedWriter(_Forwarded(descriptor, name, self._print)),
                "utf-8",
                "backslashreplace",
                line_buffering=True,
            )
            for descriptor, name in ((1, "stdout"), (2, "stderr"))
        ]
        sys.stdout, sys.stderr = self._streams
        threading.Thread(target=self._flush_late, name="flux-reports", daemon=True).start()
        self._link.open(protocol.Hello(number, os.uname().nodename, os.getpid()), self._on_order)
        try:
            while task := self._tasks.get():
                task()
        finally:
            sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
            self._cache.close()

    def _end(self, error: OSError | None) -> None:
        if error:
            os.write(2, f"the worker lost its executor: {describe(error)}\n".encode())
        else:
            self._tasks.put(None)
            time.sleep(_EXIT_SECONDS)
        self._cache.close()
        os._exit(1 if error else 0)

    def _on_order(self, order: protocol.Order) -> None:
        match order:
            case protocol.Run():
                if order.forget:
                    self._functions.clear()
                self._functions.update({k: _Function(v) for k, v in order.functions.items()})
                calls = pickle.loads(order.calls)
                self._batches.append(deque((n, self._functions[f], a) for n, f, a in calls))
                self._tasks.put(self._run_batch)
            case protocol.Recall():
                self._give_back()
            case protocol.SearchPath():
                sys.path[:] = order.entries
                importlib.invalidate_caches()
            case protocol.Prepare():
                self._tasks.put(lambda: self._prepare(order.initializer))
            case _:
                unreachable(order)

    def _give_back(self) -> None:
        ids = []
        for batch in reversed(self._batches.copy()):
            try:
                while True:
                    ids.append(batch.pop()[0])
            except IndexError:
                pass
        self._flush()
        self._link.report(protocol.Returned(ids[::-1]))

    def _prepare(self, parcel: protocol.Parcel | None) -> None:
        if parcel is not None:
            initializer, args = self._unpack(parcel)
            variables = _script_globals(initializer)
            before = dict(variables)
            initializer(*args)
            # It may have filled a dictionary or a list in place, so those count as well.
            self._initialized = {
                name: value
                for name, value in variables.items()
                if name not in before
                or before[name] is not value
                or (isinstance(value, (dict, list, set)) and not name.startswith("__"))
            }
        self._link.report(protocol.Ready())

    def _run_batch(self) -> None:
        batch = self._batches[0]
        while True:
            try:
                number, function, arguments = batch.popleft()
            except IndexError:
                break
            began = time.perf_counter()
            parcel, failure = self._call(function, arguments)
            for stream in (*self._streams, sys.stdout, sys.stderr):
                try:
                    stream.flush()
                except Exception:
                    pass  # The call has closed, detached or replaced the stream.
            with self._sending:
                self._outcomes.append((number, parcel, failure))
                self._seconds += time.perf_counter() - began
                if batch:
                    self._note_unsent(len(parcel) + len(failure or ""))
        self._batches.popleft()
        self._flush()

    def _call(
        self, function: _Function, arguments: protocol.Parcel
    ) -> tuple[protocol.Parcel, str | None]:
        failure = None
        try:
            if function.loaded is None:
                function.loaded = self._unpack(function.parcel)
                # Each function that is pickled by value brings a copy of the script's globals.
                _script_globals(function.loaded).update(self._initialized)
            args, kwargs = self._unpack(arguments)
            value = function.loaded(*args, **kwargs)
            try:
                packed = _packing.pack(value)
            except Exception as error:
                raise _packing.pickling_error("the result", error) from error
        except BaseException as error:
            frames = error.__traceback__ and error.__traceback__.tb_next
            lines = traceback.format_exception(type(error), error, frames)
            failure = "".join(lines)[-_MAX_TRACEBACK:]
            packed = _packing.pack_exception(error, lines[-1].strip())
        if isinstance(packed, _packing.Blob):
            self._link.upload(packed)
        return _packing.parcel_of(packed), failure

    def _unpack(self, parcel: protocol.Parcel) -> Any:
        if isinstance(parcel, bytes):
            return pickle.loads(parcel)
        key, sizes = parcel
        parts = [bytearray(size) for size in sizes]
        for part, offset, data in self._link.fetch(key, sizes):
            parts[part][offset : offset + len(data)] = data
        return _packing.unpack_parts(parts)

    def _print(self, stream: str, data: bytes) -> None:
        with self._sending:
            if not self._printed or self._printed[-1][0] != stream:
                self._printed.append((stream, bytearray()))
            self._printed[-1][1].extend(data)
            self._note_unsent(len(data))

    def _note_unsent(self, size: int) -> None:
        self._unsent_bytes += size
        if self._unsent_bytes >= _FLUSH_BYTES:
            self._flush()
        elif not self._flush_soon.is_set():
            self._flush_soon.set()

    def _flush_late(self) -> None:
        while self._flush_soon.wait():
            time.sleep(_FLUSH_SECONDS)
            self._flush_soon.clear()
            self._flush()

    def _flush(self) -> None:
        with self._sending:
            printed, outcomes, seconds = self._printed, self._outcomes, self._seconds
            self._printed, self._outcomes, self._seconds, self._unsent_bytes = [], [], 0.0, 0
            for stream, data in printed:
                self._link.report(protocol.Printed(stream, bytes(data)))
            if outcomes:
                self._link.report(protocol.Results(pickle.dumps(outcomes, 5), seconds))


def _script_globals(function: Any) -> dict[str, Any]:
    """The globals of a function of the caller's script, or of one that it wraps."""
    while not hasattr(function, "__globals__") and hasattr(function, "func"):
        function = function.func
    variables: dict[str, Any] = getattr(function, "__globals__", {})
    return variables if variables.get("__name__") == "__main__" else {}


def main() -> None:
    service, rank, number = sys.argv[1:]
    del sys.argv[1:]
    # After a crash, this tells the caller where in its code that was.
    faulthandler.enable(all_threads=False)
    Worker(service, int(rank)).run(int(number))
