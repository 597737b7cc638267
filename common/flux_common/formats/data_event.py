"""A piece of output as an RFC 24 event, which is never much longer than the piece."""

import binascii

from flux_common.formats.eventlog import compact_json

_PLAIN = bytes(range(32, 127)).translate(None, b'"\\')
_NOT_CONTROL = bytes(range(32, 256)) + b"\t\n\r"
_SAMPLE = 1024
# The backslash is first, since the others bring more of them.
_ESCAPES = ((b"\\", b"\\\\"), (b"\n", b"\\n"), (b'"', b'\\"'), (b"\t", b"\\t"), (b"\r", b"\\r"))
_ESCAPED = b"".join(plain for plain, _ in _ESCAPES)


def _would_swell(data: bytes) -> bool:
    """JSON spends six bytes on a control character."""
    return len(data.translate(None, _NOT_CONTROL)) > max(len(data) // 8, 64)


def _as_json_text(data: bytes) -> bytes | None:
    """Without its quotes. None for what is not text."""
    if _would_swell(data[:_SAMPLE]):
        return None
    try:
        text = None if data.isascii() else data.decode()
    except UnicodeDecodeError:
        return None
    if text is None:
        special = data.translate(None, _PLAIN)
        if not special.translate(None, _ESCAPED):
            # The usual case, at several times the speed of the JSON encoder.
            for plain, escaped in _ESCAPES:
                if plain in special:
                    data = data.replace(plain, escaped)
            return data
    if _would_swell(data):
        return None
    return compact_json(text or data.decode())[1:-1].encode()


def data_event(timestamp: float, stream: str, rank: int, data: bytes) -> bytes:
    field, text = '"data"', _as_json_text(data)
    if text is None:
        field, text = '"encoding":"base64","data"', binascii.b2a_base64(data, newline=False)
    start = f'{{"timestamp":{timestamp:.6f},"name":"data","context":{{"stream":"{stream}"'
    return b"".join((f'{start},"rank":"{rank}",{field}:"'.encode(), text, b'"}}\n'))
