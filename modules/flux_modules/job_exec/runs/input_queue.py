"""A job's standard input, on its way to its nodes.

Each node gets a copy of its own, and many copies share a link. So input is cut into pieces, and
only so many are under way as the links can hold, however wide the job is.
"""

import errno
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from flux_common.module import Request
from flux_common.protocol.wire import MAX_BACKLOG

_BYTES_UNDER_WAY = 8 << 20
_PIECES_UNDER_WAY = 16
_SMALLEST_PIECE, _LARGEST_PIECE = 1 << 12, 1 << 18


class _Piece(NamedTuple):
    data: bytes
    end: bool
    ranks: str | None
    #: The request that this is the last piece of.
    request: Request | None


class InputQueue:
    """``send(data, end, task ranks)`` gives a piece to all the nodes that have not finished."""

    def __init__(
        self, nodes: Iterable[int], send: Callable[[bytes, bool, str | None], None]
    ) -> None:
        self._nodes = set(nodes)
        self._send = send
        self._waiting: deque[_Piece] = deque()
        self._waiting_bytes = 0
        #: Each piece's request, and the nodes that have yet to take it.
        self._under_way: deque[tuple[Request | None, set[int]]] = deque()
        share = _BYTES_UNDER_WAY // len(self._nodes)
        self._size = max(_SMALLEST_PIECE, min(_LARGEST_PIECE, share // _PIECES_UNDER_WAY))
        self._window = max(1, min(_PIECES_UNDER_WAY, share // self._size))

    def add(self, request: Request, data: bytes, end: bool, ranks: str | None) -> None:
        """The request is answered when every node has taken it, or has finished."""
        if self._waiting_bytes > MAX_BACKLOG:
            raise OSError(errno.ENOBUFS, f"over {MAX_BACKLOG >> 20} MiB of input is waiting")
        self._waiting_bytes += len(data)
        *others, last = (data[at : at + self._size] for at in range(0, len(data) or 1, self._size))
        self._waiting += (_Piece(piece, False, ranks, None) for piece in others)
        self._waiting.append(_Piece(last, end, ranks, request))
        self._advance()

    def took(self, node: int) -> None:
        # In an adopted run, the answer may be to a piece that an earlier leader sent.
        next((nodes for _, nodes in self._under_way if node in nodes), set()).discard(node)
        self._advance()

    def finished(self, node: int) -> None:
        self._nodes.remove(node)
        for _, nodes in self._under_way:
            nodes.discard(node)
        self._advance()

    def _advance(self) -> None:
        while True:
            if self._waiting and len(self._under_way) < self._window:
                piece = self._waiting.popleft()
                self._waiting_bytes -= len(piece.data)
                self._under_way.append((piece.request, self._nodes.copy()))
                self._send(piece.data, piece.end, piece.ranks)
            elif self._under_way and not self._under_way[0][1]:
                if request := self._under_way.popleft()[0]:
                    request.reply()
            else:
                return
