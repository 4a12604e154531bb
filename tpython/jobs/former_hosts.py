"""Deal with the jobs of a container that was made again: the same home, under a new host name.

The home may also be shared with machines that are alive. A free lock proves that its holder has
gone only if this kernel would have seen it, so nothing else is ever judged.
"""

from __future__ import annotations

import os
from contextlib import suppress
from functools import cache

from tpython.base import locks, paths
from tpython.jobs import changes, lifecycle, records, submissions
from tpython.jobs.records import Job
from tpython.process import tree

_LOCAL_DISKS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "overlay")


@cache
def _home_disk() -> str:
    return paths.disk_kind(paths.home())


def _locks_tell(job: Job) -> bool:
    """Whether the job's host ran on this kernel, or on this disk before the last restart."""
    boot = job.born.partition("/")[0]
    with suppress(OSError), open(changes.boot_path(job.host)) as file:
        boot = boot or file.read()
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
    return not (waits and locks.path_is_held(changes.lock_path(job.host))) and _locks_tell(job)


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
