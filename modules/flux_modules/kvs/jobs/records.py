"""One ``kvs.record`` of the job manager's, and what is left of it on a full disk.

A job's output comes in the same transaction as its events. Only here, at the moment of writing,
is it known whether there is room for both; if there is not, the output gives way.
"""

import json
import syslog
from collections.abc import Hashable, Iterator
from typing import Any

from flux_common.formats import eventlog
from flux_common.formats.jobspec.stored import Phase, job_key
from flux_common.protocol.kvs import Change
from flux_modules.kvs.keys import stored_keys
from flux_modules.kvs.storage.reserve import Need
from flux_modules.kvs.storage.storage import Storage

Row = tuple[str, int, bytes]

_OUTPUT = ".guest.output"
# A jobspec or an environment over this size is too much to ask of the reserve.
_MODEST_BYTES = 1 << 16
# A commit of this size takes well under a millisecond.
_SMALL_ROWS, _SMALL_BYTES = 128, 1 << 16


def output_key(jobid: int) -> str:
    return job_key(jobid) + _OUTPUT


class Record:
    """``gaps`` has the keys of the output logs that have lost something, and for each whether it
    ends in the warning about that. ``new_gaps`` is to be added to it after the commit."""

    def __init__(
        self,
        storage: Storage,
        gaps: dict[str, bool],
        rows: list[Row],
        jobs: list[tuple[Any, ...]],
        environments: list[tuple[str, str]],
    ) -> None:
        self._storage = storage
        self._gaps = gaps
        self._rows = rows
        self._jobs = jobs
        self._environments = environments
        self.new_gaps: dict[str, bool] = {}
        self.size = sum([len(row[2]) for row in rows])
        self.small = len(rows) <= _SMALL_ROWS and self.size <= _SMALL_BYTES

    def need(self) -> Need:
        sizes = [len(data) for _, kind, data in self._rows if kind == Change.JOBSPEC]
        if not sizes:
            return Need.RECORDS
        sizes += [len(text) for _, text in self._environments]
        return Need.NEW_JOBS if max(sizes) <= _MODEST_BYTES else Need.DATA

    def write(self) -> int:
        """On the storage thread, perhaps more than once. Returns the version."""
        storage, rows = self._storage, self._rows
        if storage.database.full:
            self.new_gaps = {}
            rows = [kept for row in rows if (kept := self._without_output(row))]
        elif self._gaps:
            self.new_gaps = {row[0]: False for row in rows if row[0] in self._gaps}
        else:
            self.new_gaps = {}
        if rows or self._jobs:
            storage.tree.record(rows, stored_keys.PRIMARY)
            storage.jobs.record(self._jobs, self._environments)
        return storage.tree.version

    def changed(self) -> Iterator[Hashable]:
        yield from (f"{stored_keys.PRIMARY}.{row[0]}" for row in self._rows)
        yield from (job[0] for job in self._jobs if job[1] == Phase.INACTIVE)

    def _without_output(self, row: Row) -> Row | None:
        """The log keeps its header, its messages and its ends, which readers wait for."""
        key, kind, data = row
        if not key.endswith(_OUTPUT):
            return row
        kept = []
        for line in data.splitlines(keepends=True):
            event = json.loads(line)
            if event["name"] != "data" or "data" not in event["context"]:
                kept.append(line)
            elif not self.new_gaps.get(key, self._gaps.get(key)):
                self.new_gaps[key] = True
                message = f"output is dropped from here on, while {self._storage.database.full}"
                warning = {"level": syslog.LOG_WARNING, "message": message}
                kept.append(eventlog.line(event["timestamp"], "log", warning).encode())
        return (key, kind, b"".join(kept)) if kept else None
