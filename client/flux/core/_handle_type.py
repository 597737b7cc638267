"""The type of the handle that a future or a watcher belongs to.

The handle imports those classes, so they cannot import it. They are generic in ``Handle``: the
handle makes an ``RPC[Flux]``, and a type checker then knows that ``get_flux`` returns a ``Flux``.
"""

from typing import TYPE_CHECKING, Any, Protocol, TypeVar

if TYPE_CHECKING:
    import typing_extensions

    from flux.core._connection import Connection
    from flux.core._mailbox import Mailbox
    from flux.core._reactor import Reactor

    class _Parts(Protocol):
        _connection: Connection
        _mailbox: Mailbox
        _reactor: Reactor

    Handle = typing_extensions.TypeVar("Handle", bound=_Parts, default=Any)
else:
    Handle = TypeVar("Handle")
