"""What all the launches on a node share."""

import json
import os
import sys
from typing import Any

from flux import _hardware
from flux._environment import ascii_only
from flux_modules._launcher.children import Children
from flux_modules._launcher.limits import ResourceLimits
from flux_modules._launcher.loop import Loop
from flux_modules._launcher.protocol import CREDIT_STEP
from flux_modules._launcher.tmpdirs import Tmpdirs

# Output that has been reported but not yet stored, for the whole node and for one job.
_NODE_WINDOW = 8 << 20
_MAX_JOB_WINDOW = 2 << 20
_MIN_JOB_WINDOW = 2 * CREDIT_STEP

_ENCODING = sys.getfilesystemencoding()

#: A variable's name, and its ``name=value`` as exec wants it.
Entries = dict[str, bytes]


def entry(name: str, value: object) -> bytes:
    return f"{name}={value}".encode(_ENCODING, "surrogateescape")


class Node:
    def __init__(self, attrs: dict[str, str], children: Children, loop: Loop) -> None:
        self.attrs = attrs
        self.children = children
        self.loop = loop
        self.limits = ResourceLimits()
        self.tmpdirs = Tmpdirs(attrs["rundir"])
        self.cores = _hardware.cores()
        self.all_cpus = [cpu for core in self.cores for cpu in core]
        self.ascii_ids = ascii_only(os.environ)
        self.reports: list[tuple[Any, ...]] = []
        self.launches: dict[int, Any] = {}
        self.environments: dict[int | None, Entries] = {None: {}}

    def keep_environment(self, slot: int, text: str) -> None:
        variables = json.loads(text).items()
        self.environments[slot] = {k: entry(k, v) for k, v in variables if v is not None}

    @property
    def job_window(self) -> int:
        share = _NODE_WINDOW // (len(self.launches) or 1)
        return max(_MIN_JOB_WINDOW, min(_MAX_JOB_WINDOW, share))
