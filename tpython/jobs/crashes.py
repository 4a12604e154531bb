"""Put right the records of jobs whose keeper, launcher or host has gone.

A host goes when a container is made again: the home is the same, under a new host name. But the
home may also be shared with machines that are alive. A free lock proves that its holder has gone
only if this kernel would have seen it, so no other host's jobs are ever judged.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress
from functools import cache

from tpython.base import files, locks, paths, store, text
from tpython.jobs import changes, lifecycle, records, submissions
from tpython.jobs.records import Job
from tpython.process import tree

_LOCAL_DISKS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "overlay")
_OLDEST = 64  # A launch looks no further, since thousands of jobs may wait behind those that ran.
ORPHANED = "its keeper was killed, so its output is no longer logged"


def settle(job: Job, why: str = "its keeper died, or the machine restarted") -> Job:
    """The job's true record. One whose processes live on without a keeper stays running."""
    waits = job.state in ("queued", "held") and not job.foreground
    if waits or job.host == paths.CLUSTER or (job.finished and not records.is_active(job)):
        return job
    if job.host != paths.hostname():
        if not is_abandoned(job):
            return job
        why = f"its host {job.host} is gone"
    # On a full disk, a later look will.
    with suppress(OSError), lifecycle.own(job.id, job.host) as orphan:
        if orphan and orphan.job.finished:
            orphan.clean_up()
        elif orphan and orphan.job.state == "running":
            if tree.tagged(orphan.job.tag, job.id):
                if orphan.job.reason != ORPHANED:
                    orphan.update(reason=ORPHANED)
            elif orphan.job.gives_way_by:
                orphan.move("queued", pid=0, gpus=(), started=0, ran_before=orphan.job.seconds)
            else:
                orphan.move("lost", why)
        elif orphan and orphan.job.foreground:
            orphan.move("killed", "its launcher ended before it started")
    job = records.read(job.id)
    if job.state == "queued" and job.gives_way_by:
        with suppress(OSError):
            changes.announce([job.id])
    return job


def end_job_of_dead_keeper(outlet: str, _tag: str) -> None:
    """What a guard runs. `outlet` is the descriptor through which it holds the job."""
    import socket

    from tpython.process import guard

    job_id, fds = guard.take_back(socket.socket(fileno=int(outlet)))
    with suppress(FileNotFoundError, store.UnreadableError):
        job = records.read(job_id)
        grace = job.gives_way_by - time.time() if job.gives_way_by else job.request.grace
        guard.end_job(fds, job.log, max(0, grace), ranked=bool(job.request.ddp))
    tree.end_all(0)
    for fd in fds:
        os.close(fd)
    # The keeper may have held a job that it had not started yet. That one is still queued.
    changes.announce([job_id])
    if job_id:
        settle(records.read(job_id), "its keeper was killed")


def settle_crashed() -> None:
    """Close the jobs of which nothing is left, since a new job may resume from their outputs."""
    clear_killed_drafts()
    for job_id in records.active_ids()[:_OLDEST]:
        with suppress(OSError, store.UnreadableError):
            if not locks.path_is_held(records.marker(job_id)):
                job = records.read(job_id)
                if job.state == "running" and (job := settle(job)).finished:
                    text.say(f"{job._replace(started=0, ran_before=0).outcome}.")


def clear_killed_drafts() -> None:
    """Delete the secrets of submissions that were killed before their jobs counted."""
    for token in paths.names_in(f"{paths.host()}/drafts"):
        with suppress(OSError), submissions.alone_with(token, submissions.IN_USE) as is_dead:
            made = submissions.read_if_whole(token)
            if is_dead and not (made and set(records.all_active()).intersection(made.ids)):
                submissions.delete_secrets(token)
                os.unlink(submissions.draft_mark(token))


@cache
def _home_disk() -> str:
    return paths.disk_kind(paths.home())


def _would_see_its_locks(job: Job) -> bool:
    """Whether the job's host ran on this kernel, or on this disk before the last restart."""
    boot = job.born.partition("/")[0] or files.read_if_there(changes.boot_path(job.host)).decode()
    if boot == tree.boot_id():
        return True
    import psutil

    restarted = max(job.submitted, job.started) < psutil.boot_time()
    return (restarted or not boot) and _home_disk() in _LOCAL_DISKS


def is_abandoned(job: Job) -> bool:
    """Whether a job of another host has nobody left there to run it or to start it."""
    if locks.path_is_held(records.marker(job.id, job.host)):
        return False
    waits = job.state != "running" and not job.foreground
    has_dispatcher = waits and locks.path_is_held(changes.lock_path(job.host))
    return not has_dispatcher and _would_see_its_locks(job)


def take_over(job: Job) -> None:
    """Move the waiting jobs of this one's submission to this host."""
    here, submission = paths.hostname(), submissions.read(job.submission)
    paths.private(f"{paths.host()}/active")
    submissions.amend(submission.token, host=here)
    for job_id in submission.ids:
        with lifecycle.own(job_id, job.host) as owned:
            if owned and owned.job.state in ("queued", "held"):
                lock = records.activate_locked(owned.job._replace(host=here))
                owned.update(host=here)
                os.unlink(records.marker(job_id, job.host))
                locks.release(lock)
    changes.announce(submission.ids)
