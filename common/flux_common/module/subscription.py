"""Streams between the modules of one broker."""

from collections.abc import Callable
from typing import Any

from flux_common.module.base import LOADED, Module


class Subscription:
    """A standing stream from another module of this broker, which may come and go.

    The stream is opened now, and again whenever a module has been loaded since it broke.
    """

    def __init__(
        self,
        module: Module,
        topic: str,
        on_item: Callable[[Any], None],
        on_break: Callable[[], None] = lambda: None,
        greeting: Callable[[], Any] = lambda: None,
    ) -> None:
        self._module = module
        self._topic = topic
        self._on_item = on_item
        self._on_break = on_break
        self._greeting = greeting
        self._tag = 0
        module.listen(LOADED, lambda _: self._open())
        self._open()

    def _open(self) -> None:
        if not self._tag:
            self._tag = self._module.call(
                self._topic, self._greeting(), self._on_item, self._broke, streaming=True
            )

    def _broke(self, _: OSError) -> None:
        self._tag = 0
        self._on_break()
