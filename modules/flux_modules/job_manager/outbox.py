"""A stream to another module, which may or may not be loaded."""

from typing import Generic, TypeVar

from flux_common.module import Module, Request

M = TypeVar("M")


class Outbox(Generic[M]):
    """Sends all that one turn puts in as one item. It ignores credit: the jobs bound it."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._stream: Request | None = None
        self._items: list[M] = []

    @property
    def connected(self) -> bool:
        return self._stream is not None

    def connect(self, stream: Request | None) -> None:
        self._stream, self._items = stream, []

    def put(self, item: M) -> None:
        if self._stream:
            self._items.append(item)
            self._module.later(self._flush)

    def _flush(self) -> None:
        items, self._items = self._items, []
        if self._stream and items:
            self._stream.reply(items)
