"""Deletes finished jobs for good. Storage thread only."""

from contextlib import closing, suppress
from functools import cache

from flux_common.formats.jobspec.stored import Phase
from flux_common.protocol.wire import dumps, loads
from flux_modules.kvs.jobs.index import JobIndex
from flux_modules.kvs.keys import stored_keys
from flux_modules.kvs.keys.tree import Tree
from flux_modules.kvs.storage.database import Database

# The row of ``horizons`` that has the latest end of a purged job, in microseconds: the oldest time
# that the journal can be resumed from. No key has this name, since keys start with a number.
_JOURNAL = "journal"


def past_limits(database: Database, keep: float, ended_before: float) -> tuple[list[int], int]:
    """The inactive jobs that are too many or too old, the oldest first, and how many there are
    in all. It reads only the index, in which a position is minus the time of a job's end."""
    of_inactive = f"FROM jobs WHERE phase = {Phase.INACTIVE:d}"
    inactive = database.value(f"SELECT count(*) {of_inactive}")
    too_old = database.value(f"SELECT count(*) {of_inactive} AND position > ?", -ended_before)
    query = f"SELECT id {of_inactive} ORDER BY position DESC, id DESC LIMIT ?"
    rows = database.execute(query, (int(max(inactive - keep, too_old)),))
    return [jobid for (jobid,) in rows], inactive


def delete_jobs(database: Database, tree: Tree, ids: list[int]) -> int:
    """Delete the inactive ones among these jobs, and return their number."""
    execute = database.execute
    query = f"SELECT environment, -position FROM jobs WHERE id = ? AND phase = {Phase.INACTIVE:d}"
    deleted = {jobid: row for jobid in sorted(set(ids)) for row in execute(query, (jobid,))}
    for jobid in deleted:
        execute("DELETE FROM jobs WHERE id = ?", (jobid,))
        tree.erase(stored_keys.job_directory(jobid))
    _delete_unused(database, {digest for digest, _ in deleted.values()} - {None})
    ended = max([horizon(database), *(end for _, end in deleted.values())])
    execute("REPLACE INTO horizons VALUES (?, ?)", (_JOURNAL, round(ended * 1e6)))
    execute("UPDATE clock SET purged_job = max(purged_job, ?)", (max(deleted, default=0),))
    tree.tick()
    return len(deleted)


def horizon(database: Database) -> float:
    """When the last of all purged jobs ended, or 0."""
    return int(database.value("SELECT version FROM horizons WHERE key = ?", _JOURNAL) or 0) / 1e6


def why_missing(database: Database, jobid: int) -> str:
    """What to say of a job that is not stored."""
    if 0 < jobid <= database.value("SELECT purged_job FROM clock"):
        return "unknown job id: the job was purged, or never existed"
    return "unknown job id"


def fates(jobs: JobIndex, ids: list[int]) -> dict[int, bytes]:
    """For each of these jobs, a summary that has only what a dependency asks about."""
    found = {}
    for jobid in ids:
        with suppress(FileNotFoundError):
            job = loads(jobs.summary(jobid))
            found[jobid] = _fate("t_start" in job, job.get("result"), job.get("exception_severity"))
    return found


@cache
def _fate(started: bool, result: int | None, severity: int | None) -> bytes:
    start = {"t_start": 0.0} if started else {}
    return dumps({"result": result, "exception_severity": severity, **start})


def _delete_unused(database: Database, digests: set[str]) -> None:
    """Delete those of these environments that no job uses. A new job brings its own again.

    The search stops once each has a user, and in a sweep that is the next job.
    """
    query = f"SELECT environment FROM jobs WHERE environment IN ({','.join('?' * len(digests))})"
    with closing(database.execute(query, sorted(digests))) as users:
        while digests and (user := users.fetchone()):
            digests.discard(user[0])
    for digest in sorted(digests):
        database.execute("DELETE FROM environments WHERE digest = ?", (digest,))


def last_job_id(database: Database) -> int:
    """The highest id that a job ever had, or 0."""
    present = database.value("SELECT max(id) FROM jobs") or 0
    return int(max(present, database.value("SELECT purged_job FROM clock")))
