"""Lines of an eventlog (RFC 18), and the data events of job output (RFC 24)."""

import binascii
import json
from typing import Any

compact_json = json.JSONEncoder(separators=(",", ":")).encode


_MAX_REMEMBERED = 512
_remembered: dict[str, str] = {}


def _context_json(context: dict[str, Any]) -> str:
    """Most contexts are the same for job after job, and ``repr`` costs a fifth of JSON."""
    key = repr(context)
    if (text := _remembered.get(key)) is None:
        if len(_remembered) == _MAX_REMEMBERED:
            _remembered.clear()
        text = compact_json(context)
        if len(key) < 256:
            _remembered[key] = text
    return text


def line(timestamp: float, name: str, context: dict[str, Any] | None = None) -> str:
    """One event of our own, whose name needs no escaping."""
    if context is None:
        return f'{{"timestamp":{timestamp:.6f},"name":"{name}"}}\n'
    return f'{{"timestamp":{timestamp:.6f},"name":"{name}","context":{_context_json(context)}}}\n'


def data_of(context: dict[str, Any]) -> bytes:
    """The bytes of a data event."""
    text: str = context.get("data", "")
    data = binascii.a2b_base64(text) if context.get("encoding") == "base64" else text.encode()
    repeat: int = context.get("repeat", 1)
    return data * repeat
