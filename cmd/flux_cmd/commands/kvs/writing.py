"""The subcommands that commit. Each makes one commit, however many keys it is given."""

import os

import flux
from flux.core.handle import Flux
from flux.kvs._changes import namespace_or_default
from flux.kvs._requests import CommitFuture, Operation, kind_of, list_directory
from flux_cmd.commands.kvs.options import NAMESPACE, SEQUENCE
from flux_cmd.framework.cli import about
from flux_common.host.reading import read_bytes
from flux_common.options import Options, argument, option
from flux_common.protocol.kvs import PRIMARY_NAMESPACE, Change, Target
from flux_common.protocol.wire import MAX_MESSAGE


class CommitOptions(Options):
    namespace: str | None = NAMESPACE
    sequence: bool = SEQUENCE


class Transfer(Options):
    """The parameters of ``copy`` and ``move``."""

    source: str = argument("SOURCE")
    destination: str = argument("DESTINATION")
    source_namespace: str | None = option("-S --src-namespace=NAME", "The source's namespace.")
    destination_namespace: str | None = option("-D --dst-namespace=NAME", "The destination's.")

    def commit(self, kind: Change) -> None:
        source = Target(namespace_or_default(self.source_namespace), self.source)
        handle, operation = flux.Flux(), Operation(self.destination, kind, source.encode())
        with about(f"{self.source} to {self.destination}"):
            CommitFuture(handle, [operation], self.destination_namespace).get()


def _commit(
    handle: Flux, options: CommitOptions, operations: list[Operation], sync: bool = False
) -> None:
    with about(operations[0].key if len(operations) == 1 else "commit"):
        version = CommitFuture(handle, operations, options.namespace, sync).get()
    if options.sequence:
        print(version)


def put(
    options: CommitOptions,
    settings: list[str] = argument("KEY=VALUE..."),
    raw: bool = option("-r --raw", "Read a VALUE of - from stdin."),
    append: bool = option("-A --append", "Add to the values' ends."),
    sync: bool = option("-S --sync", "Wait until it is on disk."),
    no_merge: bool = option("-n --no-merge", "Commit on its own, as is always done."),
) -> None:
    """Store values, all of them or none.

    Example: flux kvs put run.seed=42 run.model=large
    """
    if raw and [setting.partition("=")[2] for setting in settings].count("-") > 1:
        raise ValueError("put: only one value can be read from standard input")
    operations = []
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not equals or not key:
            raise ValueError("put: you must specify a value as key=value")
        data = _standard_input() if raw and value == "-" else os.fsencode(value)
        operations.append(Operation(key, Change.APPEND if append else Change.PUT, data))
    _commit(flux.Flux(), options, operations, sync)


def _standard_input() -> bytes:
    try:
        return read_bytes("-", MAX_MESSAGE)
    except ValueError as error:
        raise ValueError(f"{error} for a commit; add more with --append") from None


def mkdir(options: CommitOptions, keys: list[str] = argument("KEY...")) -> None:
    """Make empty directories, in the place of whatever is there.

    Example: flux kvs mkdir results
    """
    _commit(flux.Flux(), options, [Operation(key, Change.MKDIR) for key in keys])


def unlink(
    options: CommitOptions,
    keys: list[str] = argument("KEY..."),
    recursive: bool = option("-R --recursive", "Remove directories that hold keys too."),
    force: bool = option("-f --force", "Accept keys that do not exist."),
) -> None:
    """Remove keys.

    Example: flux kvs unlink -R results
    """
    handle, namespace = flux.Flux(), options.namespace
    for key in keys:
        kind = kind_of(handle, key, namespace, follow=False)
        if kind is None and not force:
            raise ValueError(f"cannot unlink '{key}': No such file or directory")
        if kind == Change.MKDIR and not recursive and list_directory(handle, key, namespace):
            raise ValueError(f"cannot unlink '{key}': Directory not empty")
    _commit(handle, options, [Operation(key, Change.UNLINK) for key in keys])


def link(
    options: CommitOptions,
    target: str = argument("TARGET"),
    name: str = argument("LINKNAME"),
    target_namespace: str = option("-T --target-namespace=NAME", "The target's namespace.", ""),
) -> None:
    """Give a key, which need not exist, another name.

    Example: flux kvs link results.run7 latest
    """
    data = Target(target_namespace, target).encode()
    _commit(flux.Flux(), options, [Operation(name, Change.LINK, data)])


def copy(transfer: Transfer) -> None:
    """Copy a key, with all that is under it.

    Example: flux kvs copy results backup
    """
    transfer.commit(Change.COPY)


def move(transfer: Transfer) -> None:
    """Move a key, with all that is under it.

    Example: flux kvs move results old.results
    """
    transfer.commit(Change.MOVE)


def sync() -> None:
    """Wait until every commit is on disk, and so safe from a power cut.

    Example: flux kvs sync
    """
    CommitFuture(flux.Flux(), [], PRIMARY_NAMESPACE, sync=True).get()
