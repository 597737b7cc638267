"""What is needed to send and receive messages that are classes.

Each message is a ``NamedTuple``. Inside one broker it is handed over as it is. Between processes
it is encoded as a list, and the receiver makes the class again with ``decoded`` or a ``Codec``.
"""

import errno
from typing import Any, Generic, NoReturn, TypeVar, get_args

M = TypeVar("M", bound=tuple[Any, ...])


class Codec(Generic[M]):
    """For a union of messages, which are told apart by the name of their class."""

    def __init__(self, union: Any) -> None:
        self._classes: dict[str, type[M]] = {kind.__name__: kind for kind in get_args(union)}

    def pack(self, message: M) -> tuple[Any, ...]:
        return (type(message).__name__, *message)

    def unpack(self, values: list[Any]) -> M:
        return tuple.__new__(self._classes[values[0]], values[1:])


def decoded(kind: type[M], payload: Any) -> M:
    """A message of one known class, which may have come from another process."""
    if not (isinstance(payload, (list, tuple)) and len(payload) == len(kind.__annotations__)):
        raise OSError(errno.EPROTO, f"the message is not a {kind.__name__}")
    return tuple.__new__(kind, payload)


def expect(kind: type[M], payload: Any) -> M:
    """A message that only another module of this broker can have sent."""
    if not isinstance(payload, kind):
        raise OSError(errno.EPROTO, "that request is for Flux's own modules")
    return payload


def unreachable(message: NoReturn) -> NoReturn:
    """End a ``match`` with this, and mypy proves that it has a case for every message."""
    raise AssertionError(f"nothing handles {message!r}")
