"""Deletes finished jobs for good. Storage thread only."""

from flux._jobs.stored import Phase
from flux_modules.kvs import keys
from flux_modules.kvs.database import Database
from flux_modules.kvs.tree import Tree


def delete_jobs(database: Database, tree: Tree, ids: list[int]) -> int:
    """Delete the inactive ones among these jobs, and return their number.

    Environments that no job is left to use go too; a new job brings its own again.
    """
    execute = database.execute
    deleted = [
        jobid
        for jobid in sorted(set(ids))
        if database.value("SELECT phase FROM jobs WHERE id = ?", jobid) == Phase.INACTIVE
    ]
    for jobid in deleted:
        execute("DELETE FROM jobs WHERE id = ?", (jobid,))
        tree.erase(keys.job_directory(jobid))
    execute(
        "DELETE FROM environments"
        " WHERE digest NOT IN (SELECT environment FROM jobs WHERE environment IS NOT NULL)"
    )
    execute("UPDATE clock SET purged_job = max(purged_job, ?)", (max(deleted, default=0),))
    tree.tick()
    return len(deleted)


def last_job_id(database: Database) -> int:
    """The highest id that a job ever had, or 0."""
    present = database.value("SELECT max(id) FROM jobs") or 0
    return int(max(present, database.value("SELECT purged_job FROM clock")))
