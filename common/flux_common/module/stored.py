"""State that a module keeps in the KVS across restarts."""

import errno
import json
from typing import Any

from flux_common.errors import describe, invalid
from flux_common.module.base import Module


async def read_stored(module: Module, key: str) -> Any:
    """The JSON value of a key, or None when there is none."""
    pieces: list[bytes] = []
    ended = module.host.loop.create_future()
    module.call(
        "kvs.read",
        {"key": key},
        lambda page: pieces.extend(data for _, _, data in page["changes"]),
        lambda error: None if ended.done() else ended.set_result(error),
        streaming=True,
    )
    error: OSError = await ended
    if error.errno == errno.ENOENT:
        return None
    if error.errno != errno.ENODATA:
        raise OSError(error.errno, f"{module.name} cannot read {key}: {describe(error)}")
    try:
        return json.loads(b"".join(pieces))
    except ValueError as problem:
        raise invalid(f"the KVS key {key} is damaged: {problem}") from None
