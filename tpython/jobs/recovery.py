"""Put right the records of jobs whose keeper or launcher has died."""

from __future__ import annotations

from contextlib import suppress

from tpython.base import locks, paths, store, text
from tpython.jobs import former_hosts, lifecycle, records
from tpython.jobs.records import Job
from tpython.process import tree

_OLDEST = 64  # A launch looks no further, since thousands of jobs may wait behind those that ran.
ORPHANED = "its keeper was killed, so its output is no longer logged"


def settle(job: Job, why: str = "its keeper died, or the machine restarted") -> Job:
    """The job's true record. One whose processes live on without a keeper stays running."""
    waits = job.state in ("queued", "held") and not job.foreground
    if waits or job.host == paths.CLUSTER or (job.finished and not records.is_active(job)):
        return job
    if job.host != paths.hostname():
        if not former_hosts.is_abandoned(job):
            return job
        why = f"its host {job.host} is gone"
    # On a full disk, a later look will.
    with suppress(OSError), lifecycle.own(job.id, job.host) as orphan:
        if orphan and orphan.job.finished:
            orphan.clean_up()
        elif orphan and orphan.job.state == "running":
            if not tree.tagged(orphan.job.tag, job.id):
                orphan.move("lost", why)
            elif orphan.job.reason != ORPHANED:
                orphan.update(reason=ORPHANED)
        elif orphan and orphan.job.foreground:
            orphan.move("killed", "its launcher ended before it started")
    return records.read(job.id)


def settle_crashed() -> None:
    """Close the jobs of which nothing is left, since a new job may resume from their outputs."""
    for job_id in records.active_ids()[:_OLDEST]:
        with suppress(OSError, store.UnreadableError):
            if not locks.path_is_held(records.marker(job_id)):
                job = records.read(job_id)
                if job.state == "running" and (job := settle(job)).finished:
                    text.say(f"{job._replace(started=0).outcome}.")
