"""Events and requests, as a program receives them."""

import json
import os
from typing import Any

from flux_common import constants
from flux_common.protocol import wire

_TYPE_NAMES = {
    constants.FLUX_MSGTYPE_REQUEST: "request",
    constants.FLUX_MSGTYPE_RESPONSE: "response",
    constants.FLUX_MSGTYPE_EVENT: "event",
    constants.FLUX_MSGTYPE_CONTROL: "control",
}


def msg_typestr(msg_type: int) -> str:
    return _TYPE_NAMES.get(msg_type, "unknown")


def decode_payload(payload: Any) -> Any:
    """A payload may be given as its JSON text. Other text and bytes travel as they are."""
    if isinstance(payload, (str, bytes)):
        try:
            return json.loads(payload)
        except ValueError:
            pass
    return payload


def encode_payload(payload: Any) -> str | None:
    return payload if payload is None or isinstance(payload, str) else json.dumps(payload)


class Message:
    """Has a ``topic``, a ``payload`` and a ``type``."""

    #: An event's number, in the one order that all ranks see.
    seq = 0
    #: Whether the caller of a request expects many responses.
    streaming = False
    #: Whether the caller of a request has given it up, or has gone away.
    canceled = False
    rolemask = constants.FLUX_ROLE_OWNER
    _tag = 0
    _size = 0

    def __init__(self, type_id: int = constants.FLUX_MSGTYPE_REQUEST) -> None:
        self.type = type_id
        self.topic = ""
        self.payload: Any = None

    @classmethod
    def from_event_encode(cls, topic: str | bytes, payload: Any = None) -> "Message":
        message = cls(constants.FLUX_MSGTYPE_EVENT)
        message.topic, message.payload = os.fsdecode(topic), decode_payload(payload)
        return message

    @classmethod
    def _received(cls, received: wire.Message, size: int) -> "Message":
        message = cls(received.kind)
        message._size = size
        message.topic, message.payload = received.topic, received.payload
        if received.kind == wire.EVENT:
            message.seq = received.tag
        else:
            message._tag, message.streaming = received.tag, bool(received.flags & wire.STREAMING)
        return message

    @property
    def payload_str(self) -> str | None:
        return encode_payload(self.payload)

    @payload_str.setter
    def payload_str(self, text: str | None) -> None:
        self.payload = decode_payload(text)

    @property
    def type_str(self) -> str:
        return msg_typestr(self.type)

    @property
    def userid(self) -> int:
        """An instance has one user."""
        return os.getuid()

    def decode(self) -> tuple[int, str, str | None]:
        return self.type, self.topic, self.payload_str

    def __repr__(self) -> str:
        return f"<{self.type_str} {self.topic} {self.payload!r}>"
