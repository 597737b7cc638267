"""Deletes finished jobs for good. Storage thread only."""

from contextlib import closing

from flux._jobs.stored import Phase
from flux_modules.kvs import keys
from flux_modules.kvs.database import Database
from flux_modules.kvs.tree import Tree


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
    query = f"SELECT id, environment FROM jobs WHERE id = ? AND phase = {Phase.INACTIVE:d}"
    deleted = dict(row for jobid in sorted(set(ids)) for row in execute(query, (jobid,)))
    for jobid in deleted:
        execute("DELETE FROM jobs WHERE id = ?", (jobid,))
        tree.erase(keys.job_directory(jobid))
    _delete_unused(database, set(deleted.values()) - {None})
    execute("UPDATE clock SET purged_job = max(purged_job, ?)", (max(deleted, default=0),))
    tree.tick()
    return len(deleted)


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
