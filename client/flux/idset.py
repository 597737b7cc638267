"""Sets of non-negative integers, written like ``0-3,7`` (RFC 22)."""

from flux_common.formats.idset import IDSET_FLAG_BRACKETS as IDSET_FLAG_BRACKETS
from flux_common.formats.idset import IDSET_FLAG_RANGE as IDSET_FLAG_RANGE
from flux_common.formats.idset import IDSET_INVALID_ID as IDSET_INVALID_ID
from flux_common.formats.idset import MAX_EXPANDED as MAX_EXPANDED
from flux_common.formats.idset import IDset as IDset


def decode(string: str) -> IDset:
    return IDset(string)
