"""Ordered lists of host names, written like ``node[0-3],login`` (RFC 29)."""

from flux_common.formats.hostlist import MAX_HOSTS as MAX_HOSTS
from flux_common.formats.hostlist import MAX_NAME as MAX_NAME
from flux_common.formats.hostlist import Hostlist as Hostlist
from flux_common.formats.hostlist import Hosts as _Hosts


def decode(arg: _Hosts) -> Hostlist:
    return Hostlist(arg)
