"""``flux kvs get``, ``readlink``, and the commands about versions."""

import errno
import os
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Annotated

from typer import Argument, Option

import flux
from flux.kvs import KVSChange, get_version, wait_version
from flux.kvs._changes import ChangeDecoder
from flux.kvs._requests import ChangeStream, read_link
from flux_cmd.commands.kvs.options import Keys, Namespace, Sequence, Waitcreate
from flux_cmd.display.terminal import shown_name, write_value
from flux_cmd.framework.cli import about, warn
from flux_common.errors import plain


def get(
    keys: Keys,
    namespace: Namespace = None,
    raw: Annotated[bool, Option("-r", "--raw", help="Exact bytes, no newline.")] = False,
    label: Annotated[bool, Option("-l", "--label", help="Print KEY= before the value.")] = False,
    waitcreate: Waitcreate = False,
    watch: Annotated[bool, Option("-w", "--watch", help="Print each later value too.")] = False,
    from_version: Annotated[
        int | None,
        Option("--from-version", metavar="V", help="With --watch, print every change after V."),
    ] = None,
    show_version: Annotated[
        bool, Option("--show-version", help="Print the version and a space before the value.")
    ] = False,
    count: Annotated[
        int, Option("-c", "--count", metavar="N", min=0, help="With --watch, stop after N values.")
    ] = 0,
    uniq: Annotated[bool, Option("-u", "--uniq", help="Skip a value equal to the last.")] = False,
    append: Annotated[bool, Option("-A", "--append", help="Print only what is new.")] = False,
    full: Annotated[
        bool, Option("-f", "--full", help="See changes through parents, as is always done.")
    ] = False,
    stream: Annotated[
        bool, Option("-S", "--stream", help="Fetch the value in pieces, as is always done.")
    ] = False,
) -> None:
    """Print the values of keys, or watch a key change.

    A watch ends with an error when the key is removed. One from a version tells of the removal on
    standard error and goes on.

    Example: flux kvs get --watch --from-version=$(flux kvs version) progress.step
    """
    if from_version is not None and not watch:
        raise ValueError("--from-version can only be used with --watch")
    if watch and (stream or len(keys) > 1):
        raise ValueError("--watch takes one key, and does not go with --stream")
    handle, write = flux.Flux(), sys.stdout.buffer.writelines if raw else write_value
    for key in keys:
        decoder = ChangeDecoder(
            key, namespace, from_version, waitcreate, append, watch or waitcreate
        )
        with about(key):
            changes = ChangeStream(handle, decoder).changes()
            values = _values(changes, key, uniq, resumed=from_version is not None)
            for version, value in islice(values, (count or None) if watch else 1):
                prefix = f"{version} " * show_version + f"{key}=" * label
                newline = b"\n" if (value or show_version) and not raw else b""
                write([os.fsencode(prefix), value, newline])
                sys.stdout.flush()


def _values(
    changes: Iterator[KVSChange], key: str, uniq: bool, resumed: bool
) -> Iterator[tuple[int, bytes]]:
    last: KVSChange | None = None
    for change in changes:
        if change.raw is None and not resumed:
            raise plain(errno.ENOENT)
        if change.raw is None:
            warn(f"{key}: removed in version {change.version}")
        elif change.appended or not (uniq and last and last.raw == change.raw):
            yield change.version, change.raw
        last = change
    if not (last or resumed):
        raise plain(errno.ENOENT)  # The key belongs to a job that ended without writing it.


def readlink(
    keys: Keys,
    namespace: Namespace = None,
    namespace_only: Annotated[
        bool, Option("-o", "--namespace-only", help="Print just the target's namespace.")
    ] = False,
    key_only: Annotated[bool, Option("-k", "--key-only", help="Print just its key.")] = False,
) -> None:
    """Print the targets of links.

    Example: flux kvs readlink latest
    """
    handle = flux.Flux()
    for key in keys:
        with about(key):
            target = read_link(handle, key, namespace)
        if not namespace_only:
            print(shown_name(target.key if key_only else str(target)))
        elif target.namespace:
            print(shown_name(target.namespace))


def version(namespace: Namespace = None) -> None:
    """Print the version of the latest commit. All namespaces share one count.

    Example: flux kvs version
    """
    print(get_version(flux.Flux(), namespace))


def wait(version: Annotated[int, Argument(metavar="VERSION")], namespace: Namespace = None) -> None:
    """Wait until the KVS has reached a version.

    Example: flux kvs wait 42
    """
    wait_version(flux.Flux(), version, namespace)


def getroot(
    namespace: Namespace = None,
    sequence: Sequence = False,
    owner: Annotated[bool, Option("-o", "--owner", help="Print the owner's user id.")] = False,
) -> None:
    """Print the version or the owner of a namespace.

    Example: flux kvs getroot --sequence
    """
    if not (sequence or owner):
        raise ValueError("getroot needs --sequence or --owner: this KVS has no tree objects")
    handle = flux.Flux()
    latest = get_version(handle, namespace)
    print(handle.attr_get("security.owner") if owner else latest)
