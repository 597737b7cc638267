"""A piece of output as an RFC 24 event, which is never much longer than the piece."""

import binascii

from flux._jobs import eventlog

_PLAIN = bytes(range(32, 127)).translate(None, b'"\\')
_NOT_CONTROL = bytes(range(32, 256)) + b"\t\n\r"


def data_event(timestamp: float, stream: str, rank: int, data: bytes) -> bytes:
    special = data.translate(None, _PLAIN)
    if special.count(b"\n") == len(special):
        # The usual case, at several times the speed of the JSON encoder.
        field, text = '"data"', data.replace(b"\n", b"\\n")
    elif len(special.translate(None, _NOT_CONTROL)) > max(len(data) // 8, 64):
        # JSON would spend six bytes on each of those.
        field, text = '"encoding":"base64","data"', binascii.b2a_base64(data, newline=False)
    else:
        return eventlog.data_line(timestamp, stream, rank, data).encode()
    start = f'{{"timestamp":{timestamp:.6f},"name":"data","context":{{"stream":"{stream}"'
    return b"".join((f'{start},"rank":"{rank}",{field}:"'.encode(), text, b'"}}\n'))
