"""What tpython does on a node, for the script of a job that SLURM has started there."""

from __future__ import annotations

import os
from contextlib import suppress

from topology import cpulist, sysfs
from tpython.backends.slurm import client, script, tracking
from tpython.backends.slurm.backend import SlurmBackend
from tpython.backends.slurm.client import QueueEntry
from tpython.base import locks, paths, text
from tpython.base.errors import TpythonError
from tpython.command.build import thread_counts
from tpython.gpus.machine import allowed_cpus, divide_grant, load_machine
from tpython.jobs import (
    leftovers,
    lifecycle,
    notify,
    records,
    submissions,
    surroundings,
    written_files,
)
from tpython.model import CpuShare, Settings
from tpython.process import signals


def starting(number: str) -> int:
    """Record the start. Returns 0 if the job must read its configs from its copy."""
    job = records.read(job_id := int(number))
    if job.after and tracking.skip_if_blocked(job):
        return script.BLOCKED
    job = tracking.update(job, QueueEntry("RUNNING", ""))
    submission = submissions.of(job)
    if submission.metrics_from and job.attempts <= 1:
        written_files.note_start(job, submission)
    surroundings.record(job, submission)
    if not submission.workspace:
        return script.NO_DRIFT
    # This waits if the workspace is being emptied.
    locks.release(submissions.enter(submission.token, submissions.RUNNING))
    workspace = leftovers.workspace_of(job, submission) or submission.workspace
    begun = leftovers.run_of(job, workspace).begin(job.request, submission.context.cwd, late=True)
    if begun.changed:
        text.say(begun.note)
        with lifecycle.own(job_id, paths.CLUSTER) as owned:
            if owned:
                owned.update(changed_configs=tuple(begun.changed))
    return 0 if begun.arguments else script.NO_DRIFT


def ended(number: str) -> None:
    signals.hold_back()  # SLURM may be sending TERM to all that is left of the job.
    job, entry = records.read(int(number)), None
    with suppress(TpythonError):
        entry = client.queue(os.environ, job.slurm_id).get(job.slurm_id)
    status = tracking.read_status(job)
    over = entry and entry.state == "RUNNING" and not status.preempted
    if script.may_return(job.request) and not over:
        return  # SLURM may be about to run it again, from this workspace. A later verb will see.
    if not entry or entry.state == "RUNNING":
        stopped = status.last == "stopped-exit"
        entry = QueueEntry("TIMEOUT", "") if stopped and entry else None
    elif entry.state == "COMPLETING":  # This script still runs, so SLURM is ending the job.
        entry = QueueEntry("TIMEOUT" if entry.reason == "TimeLimit" else "CANCELLED", "")
    tracking.update(job, entry)
    if job.point and submissions.must_brake(job.submission):
        _hold_the_rest(job.submission)
    with suppress(ChildProcessError):  # SLURM would end a notifier along with this script.
        while True:
            os.wait()


def _hold_the_rest(token: str) -> None:
    submission = submissions.read(token)
    waiting = [job for job in map(records.read, submission.ids) if job.state == "queued"]
    if waiting:
        text.say(f"{submissions.BRAKE_REASON}, so the rest are held.")
        with suppress(TpythonError):
            SlurmBackend().set_held(waiting, True)
        notify.of_brake(submission)


def print_share(rank_count: str, *counts: str) -> None:
    """Print the words that put this rank on its part of the CPUs that SLURM granted."""
    ranks = int(rank_count)
    allowed = load_machine(Settings(), allowed_cpus(), False).allowed
    part = divide_grant(allowed, os.environ, ranks)[int(os.environ["LOCAL_RANK"])]
    cpus = sysfs.cpus_of(part)
    # Where SLURM binds nothing, the mask is wider than the grant.
    most = max(1, int(os.environ.get("SLURM_CPUS_ON_NODE", len(cpus) * ranks)) // ranks)
    values = thread_counts(CpuShare(cpus, len(part), most))
    ours = {*counts, *(name for name in values if name not in os.environ)}
    settings = [f"{name}={value}" for name, value in values.items() if name in ours]
    print("env", *settings, "taskset", "-c", cpulist.render(cpus))
