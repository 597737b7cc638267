"""Program against a Flux instance. ``flux.Flux()`` connects to it.

``flux.job`` submits and follows jobs, ``flux.kvs`` stores data, and ``flux.aio`` does both for
asyncio. Each is imported when it is first used. In the source, read ``core/handle.py`` first.
"""

from typing import TYPE_CHECKING

from flux._lazy import lazy_attributes

if TYPE_CHECKING:
    from flux.core.handle import Flux as Flux
else:
    __getattr__, __dir__ = lazy_attributes(
        globals(),
        {"core.handle": "Flux"},
        "aio brokermod constants eventlog future hostlist idset job kvs message resource rpc util",
    )
