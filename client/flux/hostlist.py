"""Ordered lists of host names, written like ``node[0-3],login`` (RFC 29)."""

from flux_common.formats.hostlist import *  # noqa: F403
