"""Sends our standard input to remote processes, no faster than they take it."""

import errno
import os
import sys
from collections.abc import Callable

from flux.core.handle import Flux
from flux.future import Future

_SMALLEST_CHUNK, _LARGEST_CHUNK = 1 << 12, 1 << 18
# The copies of one chunk for all receivers may share a link, so this bounds their sum.
_CHUNK_FOR_ALL = 1 << 20
_CHUNKS_IN_FLIGHT = 16
_BACKGROUND_POLL_SECONDS = 0.25


class StdinPump:
    """``send(data, end)`` returns the futures of the requests that carry one chunk."""

    def __init__(self, handle: Flux, send: Callable[[bytes, bool], list[Future]]) -> None:
        self._reactor = handle._reactor
        self._send = send
        self._chunk = _SMALLEST_CHUNK
        self._in_flight = 0
        self._stopped = False
        self._resume()

    def stop(self) -> None:
        self._stopped = True
        self._reactor.unwatch(0)

    def _resume(self) -> None:
        if not self._stopped and self._in_flight < _CHUNKS_IN_FLIGHT:
            self._reactor.watch(0, self._read)

    def _read(self) -> None:
        if in_background():
            # Reading would stop this process, and the input is for the foreground anyway.
            self._reactor.unwatch(0)
            self._reactor.after(_BACKGROUND_POLL_SECONDS, self._resume)
            return
        try:
            data = os.read(0, self._chunk)
        except BlockingIOError:
            return
        except OSError as error:
            # A closed input, as nohup leaves it, is an empty one.
            if error.errno != errno.EBADF:
                print(f"flux: warning: input ends here: {error.strerror}", file=sys.stderr)
            data = b""
        waiting = set(self._send(data, not data))
        each = _CHUNK_FOR_ALL // (len(waiting) or 1)
        self._chunk = max(_SMALLEST_CHUNK, min(_LARGEST_CHUNK, each))
        self._in_flight += 1
        for future in list(waiting):
            future.then(self._taken, waiting)
        if not data or not waiting:
            self.stop()
        elif self._in_flight >= _CHUNKS_IN_FLIGHT:
            self._reactor.unwatch(0)

    def _taken(self, future: Future, waiting: set[Future]) -> None:
        try:
            future.get()
        except OSError as error:
            # Any other error means that the receiver has ended, which is reported elsewhere.
            if error.errno == errno.ENOBUFS:
                raise
        waiting.discard(future)
        if not waiting:
            self._in_flight -= 1
            self._resume()


def in_background() -> bool:
    try:
        return os.tcgetpgrp(0) != os.getpgrp()
    except OSError:
        return False
