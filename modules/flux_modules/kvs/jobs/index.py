"""The summary of every job, and the environments that jobs share. Storage thread only.

The job manager writes these in the same transaction as the events that they sum up.
"""

import errno
from typing import Any

from flux_common.formats.jobspec.stored import Phase, StoredJobspec, job_key
from flux_modules.kvs.keys import stored_keys
from flux_modules.kvs.storage.database import Database

_PAGE = 1000
_MAX_ID = (1 << 63) - 1
_CONDITIONS = {
    "states": "state & ?",
    "results": "result & ?",
    "containing": "instr(summary, ?)",
    "before": "position < ?",
}


class JobIndex:
    def __init__(self, database: Database) -> None:
        self._database = database

    def record(self, jobs: list[tuple[Any, ...]], environments: list[tuple[str, str]]) -> None:
        self._database.insert("INSERT OR IGNORE INTO environments", environments)
        self._database.insert("REPLACE INTO jobs", jobs)

    def _column(self, name: str, jobid: int) -> Any:
        found = None
        if 0 <= jobid <= _MAX_ID:
            found = self._database.value(f"SELECT {name} FROM jobs WHERE id = ?", jobid)
        if found is None:
            raise OSError(errno.ENOENT, "unknown job id")
        return found

    def phase(self, jobid: int) -> Phase:
        return Phase(self._column("phase", jobid))

    def summary(self, jobid: int) -> bytes:
        return bytes(self._column("summary", jobid))

    def check_writable(self, stored: str) -> None:
        """Users write a job's ``guest`` directory while it runs, and its ``data`` at any time."""
        if not f"{stored}.".startswith(f"{stored_keys.PRIMARY}.job."):
            return
        jobid, rest = stored_keys.job_of(stored) or (0, "")
        if not rest.startswith(("guest.", "data.")):
            raise OSError(errno.EPERM, "the records of jobs are read-only")
        if self.phase(jobid) != Phase.RUNNING and rest.startswith("guest."):
            raise OSError(errno.EROFS, "the job is not running, so its namespace is sealed")

    def _environment(self, digest: str | None) -> str | None:
        text: str | None = self._database.value(
            "SELECT text FROM environments WHERE digest = ?", digest
        )
        return text

    def whole_jobspec(self, data: bytes) -> bytes:
        stored = StoredJobspec.decode(data)
        return stored.whole(self._environment(stored.digest))

    def page(
        self, phase: int, after: tuple[float, int] | None, where: dict[str, Any] | None = None
    ) -> list[tuple[float, int, bytes]]:
        """The next ``(position, id, summary)`` of a phase, in the order of listings.

        ``where`` may narrow it to a mask of ``states`` or ``results``, to summaries ``containing``
        some bytes, and to positions ``before`` one. ``limit`` makes the page shorter.
        """
        where = where or {}
        position, jobid = after or (float("-inf"), 0)
        terms = {sql: where[name] for name, sql in _CONDITIONS.items() if name in where}
        limit = min(where.get("limit", _PAGE), _PAGE)
        select = " AND ".join(["SELECT position, id, summary FROM jobs WHERE phase = ?", *terms])
        # Two queries, because SQLite would scan all the jobs of one priority for a row value.
        rows = self._database.execute(
            f"{select} AND position = ? AND id > ? ORDER BY id LIMIT ?",
            (phase, *terms.values(), position, jobid, limit),
        ).fetchall()
        later = self._database.execute(
            f"{select} AND position > ? ORDER BY position, id LIMIT ?",
            (phase, *terms.values(), position, limit - len(rows)),
        )
        return rows + later.fetchall()

    def latest(self, count: int) -> list[int]:
        """The ids of the last jobs submitted, the latest first. All of them for -1."""
        rows = self._database.execute("SELECT id FROM jobs ORDER BY id DESC LIMIT ?", (count,))
        return [jobid for (jobid,) in rows]

    def tally(self) -> list[tuple[bytes, int, int, int]]:
        """How many jobs there are of each ``(queue, state, result)``."""
        return self._database.execute(
            "SELECT queue, state, result, count(*) FROM jobs GROUP BY 1, 2, 3"
        ).fetchall()

    def records(self, ids: list[int]) -> dict[str, Any]:
        """What the job manager needs to take these jobs up again. Purged ones are left out."""
        jobs, digests = [], set()
        for jobid in ids:
            record = {name: self._rows(jobid, name) for name in ("eventlog", "jobspec", "R")}
            if not record["jobspec"]:
                continue
            jobs.append(
                (jobid, b"".join(record["eventlog"]), record["jobspec"][-1], record["R"][-1:])
            )
            digests.add(self._database.value("SELECT environment FROM jobs WHERE id = ?", jobid))
        return {"jobs": jobs, "environments": {d: self._environment(d) for d in digests if d}}

    def _rows(self, jobid: int, name: str) -> list[bytes]:
        key = f"{stored_keys.PRIMARY}.{job_key(jobid)}.{name}"
        query = "SELECT data FROM changes WHERE key = ? ORDER BY version, id"
        return [data for (data,) in self._database.execute(query, (key,))]
