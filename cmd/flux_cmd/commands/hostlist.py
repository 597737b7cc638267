import codecs
import os
import sys
from collections import Counter
from functools import cache
from typing import Annotated

from typer import Argument, Option

import flux
import flux.job
from flux.job import JobID
from flux_cmd.framework.cli import reworded
from flux_cmd.instance.broker_tree import hosts_by_rank
from flux_common.formats.hostlist import MAX_HOSTS, Hostlist, hosts_by_line
from flux_common.formats.idset import IDset
from flux_common.host.reading import read_document

_MAX_PIPED_HOSTS_TEXT = 16 << 20


def main(
    sources: Annotated[list[str] | None, Argument(metavar="SOURCE")] = None,
    expand: Annotated[bool, Option("-e", "--expand", help="Name each host.")] = False,
    delimiter: Annotated[
        str, Option("-d", "--delimiter", metavar="S", help="What --expand puts between hosts.")
    ] = " ",
    count: Annotated[bool, Option("-c", "--count", help="Count the hosts.")] = False,
    nth: Annotated[
        str | None,
        Option("-n", "--nth", metavar="IDS", help="Keep these places; -IDS counts from the end."),
    ] = None,
    find: Annotated[
        str | None, Option("-F", "--find", metavar="HOSTS", help="Print these hosts' places.")
    ] = None,
    limit: Annotated[
        int | None, Option("-L", "--limit", metavar="N", help="Keep the first N, or last -N.")
    ] = None,
    sort: Annotated[bool, Option("-S", "--sort", help="Sort the hosts.")] = False,
    unique: Annotated[
        bool, Option("-u", "--union", "--unique", help="Sort, and drop repeats.")
    ] = False,
    exclude: Annotated[
        str | None, Option("-x", "--exclude", metavar="HOSTS|IDS", help="Drop hosts, or places.")
    ] = None,
    intersect: Annotated[bool, Option("-i", "--intersect", help="Hosts in every source.")] = False,
    minus: Annotated[bool, Option("-m", "--minus", help="Hosts in only the first.")] = False,
    xor: Annotated[bool, Option("-X", "--xor", help="The symmetric difference.")] = False,
    fallback: Annotated[
        bool, Option("-f", "--fallback", help="Take an unknown job id for a host.")
    ] = False,
    local: Annotated[bool, Option("-l", "--local", help="Use local, not stdin.")] = False,
    quiet: Annotated[
        bool, Option("-q", "--quiet", help="Print nothing, and fail if there is no host.")
    ] = False,
) -> int:
    """Fetch, combine and print lists of hosts.

    A source is a hostlist, a job id, instance, avail, stdin, or local: the job that this runs in,
    or else the instance. On stdin, # starts a comment.

    Example: flux hostlist -led'\\n' >hostfile
    """
    if intersect + minus + xor > 1:
        raise ValueError("only one of --intersect, --minus and --xor may be given")
    lists = [
        list(hosts)
        for source in sources or ["local" if local else "stdin"]
        for hosts in _read(source, fallback)
    ]
    hosts = _combine(lists or [[]], intersect, minus, xor)
    if exclude:
        hosts = _without(hosts, exclude)
    if unique or sort:
        hosts = list(Hostlist(hosts).uniq() if unique else Hostlist(hosts).sort())
    if limit is not None:
        hosts = hosts[:limit] if limit >= 0 else hosts[limit:]
    if nth is not None:
        hosts = _at(hosts, nth)
    if quiet:
        return int(not hosts)
    if find is not None:
        print(*Hostlist(hosts).index(find))
    elif count:
        print(len(hosts))
    elif expand:
        between = codecs.decode(delimiter.encode("latin-1", "backslashreplace"), "unicode_escape")
        print(between.join(hosts))
    else:
        print(Hostlist(hosts))
    return 0


@cache
def _handle() -> flux.Flux:
    return flux.Flux()


def _read(source: str, fallback: bool) -> list[Hostlist]:
    if source in ("stdin", "-"):
        if sys.stdin.isatty():
            raise ValueError("name a source, or pipe hosts in. See 'flux hostlist --help'")
        return _piped()
    if source.startswith("#") or ("/" in source and os.path.isfile(source)):
        raise ValueError(f"{source!r} is not a host. To read a file, use: flux hostlist - <FILE")
    if source == "local":
        source = os.environ.get("FLUX_JOB_ID", "instance")
    if source == "instance":
        return [Hostlist(hosts_by_rank(_handle()).values())]
    if source in ("avail", "available"):
        from flux.resource import resource_list

        return [resource_list(_handle()).get().up.nodelist]
    try:
        jobid = JobID(source)
    except ValueError:
        return [Hostlist(source)]
    try:
        listed = flux.job.job_list_id(_handle(), jobid, ["nodelist"])
        with reworded(FileNotFoundError, f"job {source} not found"):
            return [Hostlist(listed.get_job().get("nodelist", ""))]
    except FileNotFoundError:
        if fallback:
            return [Hostlist(source)]
        raise


def _piped() -> list[Hostlist]:
    text, lists, count = read_document("-", _MAX_PIPED_HOSTS_TEXT), [], 0
    try:
        for hosts in hosts_by_line(text):
            lists.append(hosts)
            if (count := count + len(hosts)) > MAX_HOSTS:
                raise ValueError(f"it is over the limit of {MAX_HOSTS} hosts")
    except ValueError as error:
        raise ValueError(f"standard input: {error}") from None
    return lists


def _combine(lists: list[list[str]], intersect: bool, minus: bool, xor: bool) -> list[str]:
    if minus:
        later = {host for hosts in lists[1:] for host in hosts}
        return [host for host in lists[0] if host not in later]
    if not (intersect or xor):
        return [host for hosts in lists for host in hosts]
    counts = Counter(host for hosts in lists for host in set(hosts))
    kept = (host for host, n in counts.items() if (n == len(lists) if intersect else n % 2))
    return list(Hostlist(kept).sort())


def _without(hosts: list[str], excluded: str) -> list[str]:
    try:
        places = IDset(excluded)
    except ValueError:
        names = set(Hostlist(excluded))
        return [host for host in hosts if host not in names]
    return [host for place, host in enumerate(hosts) if place not in places]


def _at(hosts: list[str], ids: str) -> list[str]:
    places, from_end = IDset(ids.removeprefix("-")), ids.startswith("-")
    if places and places.last() >= len(hosts) + from_end:
        raise ValueError(f"--nth={ids} is out of range: there are {len(hosts)} hosts")
    if from_end:
        return [hosts[-place] for place in reversed(list(places))]
    return [hosts[place] for place in places]
