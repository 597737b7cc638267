"""Keeps jobs from being purged while a command has yet to read them."""

import os
from collections.abc import Iterable

from flux.core.handle import Flux
from flux_common.constants import FLUX_RPC_NORESPONSE, FLUX_RPC_STREAMING


class Hold:
    """It lasts until ``close``, or until the handle's connection ends.

    With ``existing``, it holds every job that there is now. A submission that gives the hold's
    ``name`` as its ``hold`` has its jobs held from their first moment.
    """

    def __init__(self, handle: Flux, ids: Iterable[int] = (), existing: bool = False) -> None:
        self.name = os.urandom(8).hex()
        self._handle = handle
        request = {"name": self.name, "ids": [*map(int, ids)], "existing": existing}
        self._stream = handle.rpc("kvs.jobs-hold", request, flags=FLUX_RPC_STREAMING)

    def add(self, ids: Iterable[int]) -> None:
        self._change("kvs.jobs-hold-more", ids)

    def release(self, jobid: int) -> None:
        self._change("kvs.jobs-release", [jobid])

    def close(self) -> None:
        self._stream.cancel()

    def _change(self, topic: str, ids: Iterable[int]) -> None:
        # What has been received is still worth showing when the connection has ended.
        if not self._handle._connection.session.error:
            request = {"name": self.name, "ids": [*map(int, ids)]}
            self._handle.rpc(topic, request, flags=FLUX_RPC_NORESPONSE)
