"""Chooses the address at which brokers on other hosts reach this one."""

import errno
import ipaddress
import os
import socket
from pathlib import Path

import psutil

Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def choose(hint: str) -> Address:
    """``hint`` is default-route, hostname, an interface, or a network such as 10.0.2.0/24."""
    interfaces = _interfaces()
    everything = [address for addresses in interfaces.values() for address in addresses]
    if hint in ("default-route", "hostname"):
        # Compute nodes often have no default route, and names often resolve to loopback.
        candidates = interfaces.get(_default_interface(), []) if hint == "default-route" else []
        if all(address.is_loopback for address in candidates):
            candidates = [address for address in _resolve_own_name() if address in everything]
        return min([*candidates, *everything], key=lambda address: address.is_loopback)
    if interfaces.get(hint):
        return interfaces[hint][0]
    try:
        network = ipaddress.ip_network(hint, strict=False)
        return next(address for address in everything if address in network)
    except (ValueError, StopIteration):
        known = ", ".join(f"{name} ({found[0]})" for name, found in interfaces.items() if found)
        problem = f"tbon.interface-hint={hint} matches nothing on {os.uname().nodename}"
        raise OSError(errno.EADDRNOTAVAIL, f"{problem}, which has {known}") from None


def _interfaces() -> dict[str, list[Address]]:
    """The addresses of each interface that is up, those of the preferred version first."""
    preferred = 6 if "FLUX_IPADDR_V6" in os.environ else 4
    down = {name for name, state in psutil.net_if_stats().items() if not state.isup}
    found: dict[str, list[Address]] = {}
    for name, entries in psutil.net_if_addrs().items():
        addresses = [
            ipaddress.ip_address(entry.address)
            for entry in entries
            # An address with a scope, like fe80::1%eth0, means nothing to another host.
            if entry.family in (socket.AF_INET, socket.AF_INET6) and "%" not in entry.address
        ]
        if name not in down:
            found[name] = sorted(addresses, key=lambda address: address.version != preferred)
    if not any(found.values()):
        raise OSError(errno.ENETDOWN, f"{os.uname().nodename} has no network interface that is up")
    return found


def _default_interface() -> str:
    routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    defaults = [(int(route[6]), route[0]) for route in routes if not int(route[7], 16)]
    return min(defaults, default=(0, ""))[1]


def _resolve_own_name() -> list[Address]:
    family = socket.AF_INET6 if "FLUX_IPADDR_V6" in os.environ else socket.AF_INET
    try:
        answers = socket.getaddrinfo(os.uname().nodename, None, family)
    except socket.gaierror:
        return []
    return [ipaddress.ip_address(answer[4][0]) for answer in answers]
