"""An instance's configuration, read from TOML or JSON."""

import json
from pathlib import Path
from typing import Any

import tomli

from flux._errors import invalid
from flux.util import set_treedict

Table = dict[str, Any]

_SHOWN = 80


def parse(source: str, content: bytes) -> Table:
    """Parse TOML, or JSON when ``source`` ends in ``.json`` or the text starts with a brace."""
    try:
        text = content.decode("utf-8-sig")
        is_json = source.endswith(".json") or text.lstrip().startswith("{")
        table = json.loads(text) if is_json else tomli.loads(text)
    except (ValueError, RecursionError) as error:
        # With escapes, since the culprit is often a character that cannot be seen.
        number = getattr(error, "lineno", 0)
        line = f": {text.split(chr(10))[number - 1][:_SHOWN]!r}" if number else ""
        raise invalid(f"{source}: {error}{line}") from None
    if not isinstance(table, dict):
        raise invalid(f"{source}: the configuration must be a table")
    return table


def merge(table: Table, update: Table) -> None:
    for key, value in update.items():
        if isinstance(value, dict) and isinstance(table.get(key), dict):
            merge(table[key], value)
        else:
            table[key] = value


def load(path: str) -> Table:
    """Read one file, or all the ``*.toml`` of a directory in the order of their names."""
    table: Table = {}
    for file in sorted(Path(path).glob("[!.]*.toml")) if Path(path).is_dir() else [Path(path)]:
        merge(table, parse(str(file), file.read_bytes()))
    return table


def from_option(value: str) -> Table:
    """The table that a ``--conf`` value stands for: inline text, KEY=VALUE, or a path."""
    if value.startswith("{") or "\n" in value:
        return parse("--conf", value.encode(errors="surrogateescape"))
    key, is_setting, text = value.partition("=")
    if not is_setting:
        return load(value)
    table: Table = {}
    try:
        set_treedict(table, key, json.loads(text))
    except ValueError:
        set_treedict(table, key, text)
    return table
