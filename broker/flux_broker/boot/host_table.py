"""The ``[bootstrap]`` table: every host of an instance, in rank order, and how to reach it."""

from typing import Any

from flux_broker.overlay.topology import Topology
from flux_common.errors import invalid
from flux_common.formats.hostlist import Hostlist

_KEYS = {
    "curve_cert": str,
    "default_bind": str,
    "default_connect": str,
    "default_port": int,
    "enable_ipv6": bool,
    "hosts": list,
}
_HOST_KEYS = {"host": str, "bind": str, "connect": str, "parent": str}
_KINDS = {str: "a string", int: "an integer", bool: "true or false", list: "an array"}


def _check(name: str, table: Any, kinds: dict[str, Any]) -> None:
    if not isinstance(table, dict):
        raise invalid(f"{name} must be a table")
    for key, value in table.items():
        if key not in kinds:
            raise invalid(f"{name} has no key {key}: it takes {', '.join(kinds)}")
        if type(value) is not kinds[key]:
            raise invalid(f"{name}.{key} must be {_KINDS[kinds[key]]}")


class HostTable:
    def __init__(self, table: Any) -> None:
        _check("bootstrap", table, _KEYS)
        self._table = table
        self.certificate: str | None = table.get("curve_cert")
        self.ipv6: bool = table.get("enable_ipv6", False)
        # The hosts of one entry share its dictionary. A later entry adds to an earlier one.
        self._entries: dict[str, dict[str, str]] = {}
        for entry in table.get("hosts", []):
            _check("bootstrap.hosts[]", entry, _HOST_KEYS)
            if not entry.get("host"):
                raise invalid("each entry of bootstrap.hosts needs a host")
            for host in Hostlist(entry["host"]):
                earlier = self._entries.get(host)
                self._entries[host] = earlier | entry if earlier else entry
        self.hosts = list(self._entries)
        self._ranks = {host: rank for rank, host in enumerate(self.hosts)}
        if len(self.hosts) > 1 and not self.certificate:
            raise invalid("bootstrap.curve_cert is needed for several hosts: see 'flux keygen'")

    def rank_of(self, host: str) -> int:
        if host not in self._ranks:
            raise invalid(f"{host} is not in bootstrap.hosts, which has {Hostlist(self.hosts)}")
        return self._ranks[host]

    def topology(self, uri: str) -> Topology:
        named = {
            host: entry["parent"] for host, entry in self._entries.items() if "parent" in entry
        }
        if not named:
            return Topology.parse(uri, len(self.hosts))
        if uri != "custom":
            raise invalid(f"bootstrap.hosts names parents, which needs tbon.topo=custom, not {uri}")
        if self.hosts[0] in named:
            raise invalid(f"bootstrap.hosts: {self.hosts[0]} is rank 0, so it can have no parent")
        topology = Topology([self.rank_of(named.get(host, self.hosts[0])) for host in self.hosts])
        if cut_off := set(range(1, topology.size)).difference(topology.descendants(0)):
            hosts = Hostlist(self.hosts[rank] for rank in sorted(cut_off))
            raise invalid(f"bootstrap.hosts: the parents of {hosts} form a loop")
        return topology

    def endpoint(self, rank: int, side: str) -> str:
        """Where a rank listens (``bind``), or where others find it (``connect``)."""
        host = self.hosts[rank]
        template: str = self._entries[host].get(side) or self._table.get(f"default_{side}", "")
        if not template:
            raise invalid(f"bootstrap: {host} has children, so it needs {side} or default_{side}")
        if not template.startswith(("tcp://", "ipc://")):
            raise invalid(f"bootstrap: {template} is not an endpoint, such as tcp://%h:8050")
        if "%p" in template and not 0 < self._table.get("default_port", 0) < 65536:
            raise invalid(f"bootstrap: {template} needs a default_port from 1 to 65535")
        return template.replace("%p", str(self._table.get("default_port"))).replace("%h", host)

    def check(self, topology_uri: str) -> None:
        """Raise whatever would keep one of the hosts from starting."""
        for parent in set(self.topology(topology_uri).parents[1:]):
            self.endpoint(parent, "bind")
            self.endpoint(parent, "connect")
        if self.certificate:
            from flux_broker.boot import certificate  # It imports ZeroMQ, which is slow.

            certificate.load(self.certificate)
