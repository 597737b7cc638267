"""A request, and the future of its responses."""

import errno
from typing import Any

from flux.core._handle_type import Handle
from flux.future import Future
from flux.message import decode_payload, encode_payload
from flux_common.constants import FLUX_NODEID_ANY, FLUX_RPC_NORESPONSE
from flux_common.protocol.wire import REQUEST, STREAM_WINDOW, STREAMING, Message


class RPC(Future[Handle]):
    """A stream ends with an ``OSError``, whose errno is ENODATA when all went well."""

    _credit_owed = _tag = 0
    _undecodable = False

    def __init__(
        self,
        flux_handle: Handle,
        topic: str | bytes,
        payload: Any = None,
        nodeid: int = FLUX_NODEID_ANY,
        flags: int = 0,
    ) -> None:
        super().__init__(flux_handle)
        if isinstance(topic, bytes):
            topic = topic.decode()
        if not (isinstance(topic, str) and isinstance(nodeid, int)):
            raise TypeError("a request needs a string as its topic and an integer as its rank")
        payload = decode_payload(payload)
        self._session = flux_handle._connection.session
        self._streaming = flags & STREAMING
        if flags & FLUX_RPC_NORESPONSE:
            self._session.send(Message(REQUEST, topic, payload, 0, nodeid))
            self._fulfill(OSError(errno.EINVAL, "the request asked for no response"))
        else:
            self._tag = self._session.request(
                topic, payload, nodeid, self._streaming, self._receive
            )

    def get_str(self) -> str | None:
        """The response as JSON text."""
        return encode_payload(self.get())

    def cancel(self, stop: bool = False) -> None:
        super().cancel(stop)
        self._session.cancel(self._tag)

    def reset(self) -> None:
        super().reset()
        self._return_credit()

    def _decode(self, payload: Any) -> list[Any]:
        """The results that one response holds. Subclasses override this."""
        return [payload]

    def _receive(self, response: Message) -> None:
        if self._undecodable:
            return
        if response.errnum:
            self._fulfill(response.error())
            return
        self._credit_owed += 1
        self._ended = not self._streaming
        try:
            results = self._decode(response.payload)
        except Exception as error:  # It becomes this future's result, and harms no other.
            results, self._undecodable = [error], True
            self._session.cancel(self._tag)
        self._fulfill(*results)
        self._return_credit()

    def _return_credit(self) -> None:
        if self._credit_owed >= STREAM_WINDOW // 2 and not self._results:
            owed, self._credit_owed = self._credit_owed, 0
            self._session.grant(self._tag, owed)
