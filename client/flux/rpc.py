"""A request, and the future of its responses."""

import errno
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from flux._wire import REQUEST, STREAM_WINDOW, STREAMING, Message
from flux.constants import FLUX_NODEID_ANY, FLUX_RPC_NORESPONSE
from flux.future import Future

if TYPE_CHECKING:
    from flux.core.handle import Flux


class RPC(Future):
    """A stream ends with an ``OSError``, whose errno is ENODATA when all went well."""

    def __init__(
        self,
        flux_handle: "Flux",
        topic: str,
        payload: Any = None,
        nodeid: int = FLUX_NODEID_ANY,
        flags: int = 0,
    ) -> None:
        super().__init__(flux_handle)
        self._session = flux_handle._connection.session
        self._credit_owed = self._tag = 0
        if flags & FLUX_RPC_NORESPONSE:
            self._session.send(Message(REQUEST, topic, payload, 0, nodeid))
            self._fulfill(OSError(errno.EINVAL, "the request asked for no response"))
        else:
            self._tag = self._session.request(
                topic, payload, nodeid, flags & STREAMING, self._receive
            )

    def cancel(self) -> None:
        """End a stream, or a request that is waiting."""
        self._session.cancel(self._tag)

    def reset(self) -> None:
        super().reset()
        self._return_credit()

    def _decode(self, payload: Any) -> list[Any]:
        """The results that one response holds. Subclasses know better."""
        return [payload]

    def _receive(self, response: Message) -> None:
        if response.errnum:
            self._fulfill(response.error())
            return
        self._credit_owed += 1
        try:
            self._fulfill(*self._decode(response.payload))
        except OSError as error:
            self._fulfill(error)
            self.cancel()
        self._return_credit()

    def _return_credit(self) -> None:
        if self._credit_owed >= STREAM_WINDOW // 2 and not self._results:
            owed, self._credit_owed = self._credit_owed, 0
            self._session.grant(self._tag, owed)

    def _next(self) -> Any:
        """Take the next result of a stream. None at its end."""
        try:
            result = self.get()
        except OSError as error:
            if error.errno == errno.ENODATA:
                return None
            raise
        self.reset()
        return result

    def _stream(self) -> Iterator[Any]:
        try:
            yield from iter(self._next, None)
        finally:
            self.cancel()
