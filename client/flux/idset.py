"""Sets of non-negative integers, written like ``0-3,7`` (RFC 22)."""

from flux_common.formats.idset import *  # noqa: F403
