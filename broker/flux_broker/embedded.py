"""The process behind ``flux.Instance``.

It reads what to start from the first line of its input, and writes the URI once the instance is
ready. The instance ends when the input does, which Linux sees to if the owner is killed.
"""

import json
import sys

from flux_broker.services.config_check import check_config
from flux_broker.start import BrokerArguments, start
from flux_broker.system.supervisor import LocalInstance
from flux_common.errors import describe
from flux_common.formats.config import loading
from flux_common.formats.fields import get_treedict
from flux_common.formats.hostlist import Hostlist

_INITIAL_PROGRAM = ["/bin/sh", "-c", 'printf "%s\\n" "$FLUX_URI"; read _; exit 0']


def _inventory_hosts(config_text: str, size: int) -> list[str] | None:
    """The first hosts of the inventory. Its ranks follow the order in which it names them."""
    config = loading.from_option(config_text)
    check_config(config)
    entries = get_treedict(config, "resource.config") or []
    hosts = list(dict.fromkeys(host for entry in entries for host in Hostlist(entry["hosts"])))
    if 0 < len(hosts) < size:
        raise ValueError(f"the size is {size}, but resource.config names {len(hosts)} hosts")
    return hosts[:size] or None


def main() -> None:
    request = json.loads(sys.stdin.buffer.readline())
    size, config, named = request["size"], request["config"], request["hosts"]
    try:
        hosts = list(Hostlist(named)) if named else _inventory_hosts(config, size)
        if hosts and len(hosts) != size:
            raise ValueError(f"the size is {size}, but hosts names {len(hosts)}")
        local = LocalInstance(size, hosts)
        code = start(
            BrokerArguments(_INITIAL_PROGRAM, request["settings"], conf=[config], local=local)
        )
    except (OSError, ValueError) as error:
        sys.exit(describe(error))
    sys.exit(code)
