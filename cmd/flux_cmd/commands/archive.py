"""Keep files in the KVS, to unpack them on any node."""

import os
import stat
import sys
from fnmatch import fnmatchcase
from typing import Annotated

from typer import Argument, Option

import flux
from flux.kvs._changes import namespace_or_default
from flux_cmd.display.terminal import printable
from flux_cmd.framework.cli import Options, warn
from flux_cmd.instance.archive import Archive, Entry, OnEntry
from flux_common.formats.eventlog import compact_json
from flux_common.formats.units import parse_fsd
from flux_common.protocol.kvs import PRIMARY_NAMESPACE

_Pattern = Annotated[str | None, Argument(metavar="PATTERN")]
_Directory = Annotated[str, Option("-C", "--directory", metavar="DIR", help="Work in DIR.")]
_Verbose = Annotated[
    str | None, Option("-v", "--verbose", metavar="[LEVEL]", help="List the files; 2 for details.")
]


class ArchiveChoice(Options):
    name: Annotated[str, Option("-n", "--name", metavar="NAME", help="The archive.")] = "main"
    no_force_primary: Annotated[
        bool, Option("--no-force-primary", help="Use the namespace in FLUX_KVS_NAMESPACE.")
    ] = False

    def open(self) -> Archive:
        namespace = namespace_or_default(None if self.no_force_primary else PRIMARY_NAMESPACE)
        return Archive(flux.Flux(), self.name, namespace)


def _line(entry: Entry, long: bool) -> str:
    mode = entry["mode"]
    kind = stat.filemode(mode)[0].replace("-", "f")
    details = f"{kind} {stat.S_IMODE(mode):04o} {entry.get('size', 0):8} " if long else ""
    return details + printable(entry["path"])


def _reporter(verbose: str | None) -> OnEntry:
    if verbose and not verbose.isdecimal():
        raise ValueError(f"--verbose takes a number, not {verbose!r}")
    level = 0 if verbose is None else int(verbose or 1)
    return lambda entry: print(_line(entry, level > 1), file=sys.stderr) if level else None


def _matching(entries: list[Entry], pattern: str | None) -> list[Entry]:
    found = [entry for entry in entries if fnmatchcase(entry["path"], pattern or "*")]
    if pattern and not found:
        warn(f"No files matched pattern '{pattern}'")
    return found


def create(
    choice: ArchiveChoice,
    paths: Annotated[list[str], Argument(metavar="PATH...")],
    directory: _Directory = ".",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the archive.")] = False,
    append: Annotated[bool, Option("--append", help="Add to the archive.")] = False,
    preserve: Annotated[
        bool, Option("--preserve", help="Keep it over a restart, as is always done.")
    ] = False,
    verbose: _Verbose = None,
) -> None:
    """Store files, and directories with all that is in them.

    Example: flux archive create -C /project dataset
    """
    if overwrite and append:
        raise ValueError("--overwrite and --append do not go together")
    archive = choice.open()
    if not (overwrite or append) and archive.exists():
        raise ValueError(f"{archive.key}: key exists")
    os.chdir(directory)
    archive.add(paths, overwrite, _reporter(verbose))


def list_(
    choice: ArchiveChoice,
    pattern: _Pattern = None,
    long: Annotated[bool, Option("-l", "--long", help="Show type, mode and size.")] = False,
    raw: Annotated[bool, Option("--raw", help="Print each entry as JSON.")] = False,
) -> None:
    """List the files in an archive, or those that match a glob pattern.

    Example: flux archive list --long '*.csv'
    """
    for entry in _matching(choice.open().entries(), pattern):
        del entry["part"]
        print(compact_json(entry) if raw else _line(entry, long))


def extract(
    choice: ArchiveChoice,
    pattern: _Pattern = None,
    directory: _Directory = ".",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace existing files.")] = False,
    waitcreate: Annotated[
        str | None,
        Option("--waitcreate", metavar="[FSD]", help="Wait for the archive, at most so long."),
    ] = None,
    list_only: Annotated[bool, Option("-t", "--list-only", help="Only list the files.")] = False,
    verbose: _Verbose = None,
) -> None:
    """Unpack the files of an archive, or those that match a glob pattern.

    Example: flux exec flux archive extract -C /tmp
    """
    archive = choice.open()
    entries = archive.entries(None if waitcreate is None else parse_fsd(waitcreate or "inf"))
    wanted = _matching(entries, pattern)
    if list_only:
        for entry in wanted:
            print(_line(entry, long=verbose is not None))
    else:
        os.chdir(directory)
        archive.extract(entries, wanted, overwrite, _reporter(verbose))


def remove(
    choice: ArchiveChoice,
    force: Annotated[bool, Option("-f", "--force", help="Accept that there is none.")] = False,
) -> None:
    """Delete an archive.

    Example: flux archive remove --name=dataset
    """
    archive = choice.open()
    if not force and not archive.exists():
        raise ValueError(f"{archive.key} does not exist")
    archive.remove()


COMMANDS = {"create": create, "list": list_, "extract": extract, "remove": remove}
