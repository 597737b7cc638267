import pwd
import time
from contextlib import suppress

import flux
from flux.resource import resource_status
from flux_cmd.instance.broker_tree import broker_ranks
from flux_common.formats.units import fsd


def main() -> None:
    """Print how long the instance has run, its owner, depth and size, and what is out of service.

    Example: flux uptime
    """
    handle = flux.Flux()
    life = handle.rpc("broker.state").get()
    owner = handle.attr_get("security.owner")
    with suppress(KeyError):
        owner = pwd.getpwuid(int(owner)).pw_name
    facts = [
        f"{time.strftime('%H:%M:%S')} {life['state']} {fsd(life['duration'])}",
        f"owner {owner}",
        f"depth {handle.attr_get('instance-level')}",
        f"size {len(broker_ranks(handle))}",
    ]
    notices = []
    # The modules that know these are not there while the instance starts or ends.
    with suppress(OSError):
        nodes = resource_status(handle).get()
        counts = {
            "drained": len(nodes.drained) + len(nodes.draining),
            "offline": len(nodes.offline),
        }
        facts += [f"{count} {name}" for name, count in counts.items() if count]
    with suppress(OSError):
        queues = handle.rpc("job-manager.queue-status").get()["queues"].values()
        for part, notice in (
            ("submission", "submit disabled"),
            ("scheduling", "scheduler stopped"),
        ):
            if all(queue[part] is not None for queue in queues):
                notices.append(notice)
    print(f" {',  '.join(facts)}")
    if notices:
        print(f"  {',  '.join(notices)}")
