"""Lines of an eventlog (RFC 18), and the data events of job output (RFC 24)."""

import binascii
import json
from typing import Any

compact_json = json.JSONEncoder(separators=(",", ":")).encode


class Encoded(dict[str, Any]):
    """A context that has its JSON at hand, and so may not be changed."""

    __slots__ = ("json",)

    def __init__(self, context: dict[str, Any], json: str = "") -> None:
        self.update(context)
        self.json = json or compact_json(context)


def line(timestamp: float, name: str, context: dict[str, Any] | None = None) -> str:
    """One event of our own, whose name needs no escaping."""
    if context is None:
        return f'{{"timestamp":{timestamp:.6f},"name":"{name}"}}\n'
    text = context.json if type(context) is Encoded else compact_json(context)
    return f'{{"timestamp":{timestamp:.6f},"name":"{name}","context":{text}}}\n'


def data_of(context: dict[str, Any]) -> bytes:
    """The bytes of a data event."""
    text: str = context.get("data", "")
    data = binascii.a2b_base64(text) if context.get("encoding") == "base64" else text.encode()
    repeat: int = context.get("repeat", 1)
    return data * repeat
