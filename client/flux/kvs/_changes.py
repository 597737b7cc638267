"""Turns the responses of ``kvs.read`` into a key's changes. No I/O, so any handle can use it."""

import json
import os
from collections import deque
from typing import Any, NamedTuple

from flux_common.protocol.kvs import PRIMARY_NAMESPACE, Change

_WRITES = (Change.PUT, Change.APPEND)


def namespace_or_default(namespace: str | None) -> str:
    return namespace or os.environ.get("FLUX_KVS_NAMESPACE") or PRIMARY_NAMESPACE


def decode_value(raw: bytes) -> Any:
    """JSON if it is that, else text, else the bytes. An empty value is None."""
    try:
        text = raw.decode()
    except UnicodeDecodeError:
        return raw
    try:
        return json.loads(text) if text else None
    except (ValueError, RecursionError):
        return text


class KVSChange(NamedTuple):
    """What one commit made of a key."""

    #: The commit's version. A watch from it goes on with the next change.
    version: int
    #: The value's bytes. None if the key was unlinked, or became a directory or a link.
    raw: bytes | None
    #: True if ``raw`` holds only what was appended, which a watch must ask for.
    appended: bool = False

    @property
    def removed(self) -> bool:
        return self.raw is None

    @property
    def value(self) -> Any:
        return None if self.raw is None else decode_value(self.raw)


class ChangeDecoder:
    """Send ``request`` to ``kvs.read`` as a stream, and ``feed`` each response.

    With no ``from_version``, the first change is the value that the key has at the start.
    """

    def __init__(
        self,
        key: str,
        namespace: str | None = None,
        from_version: int | None = None,
        waitcreate: bool = False,
        appends: bool = False,
        watch: bool = True,
    ) -> None:
        self.request = {
            "namespace": namespace_or_default(namespace),
            "key": key,
            "watch": watch,
            "waitcreate": waitcreate,
            "since": from_version,
            "base": from_version is None or not appends,
        }
        self._show_start = from_version is None
        self._appends = appends
        self._incomplete: deque[tuple[int, int, bytes]] = deque()
        self._pieces: list[bytes] | None = None

    def feed(self, response: dict[str, Any]) -> list[KVSChange]:
        # A commit may span responses. All commits up to the starting version count as one.
        since, complete, incomplete = response["since"], response["complete"], self._incomplete
        incomplete.extend((max(at, since), kind, data) for at, kind, data in response["changes"])
        changes = []
        while incomplete and (version := incomplete[0][0]) <= complete:
            change = self._take_commit(version, is_start=version == since)
            if version > since or (self._show_start and not change.removed):
                changes.append(change)
        return changes

    def _take_commit(self, version: int, is_start: bool) -> KVSChange:
        appended = self._appends and not is_start
        pieces = None if self._appends else self._pieces
        while self._incomplete and self._incomplete[0][0] == version:
            _, kind, data = self._incomplete.popleft()
            if kind != Change.APPEND:
                appended, pieces = False, None
            if kind in _WRITES:
                pieces = pieces or []
                pieces.append(data)
        raw = None if pieces is None else b"".join(pieces)
        self._pieces = None if raw is None or self._appends else [raw]
        return KVSChange(version, raw, appended)
