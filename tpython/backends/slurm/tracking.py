"""Keep the records of SLURM jobs true, from SLURM's queue and from what their scripts wrote."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from tpython.backends.slurm import client
from tpython.backends.slurm.client import QueueEntry
from tpython.base import files, paths, store, text
from tpython.base.errors import CANNOT_START, TpythonError
from tpython.jobs import cause, lifecycle, records
from tpython.jobs.records import UNFINISHED, Job

_WAITING = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT")
_ENDED = {
    "COMPLETED": ("succeeded", ""),
    "FAILED": ("failed", ""),
    "OUT_OF_MEMORY": ("failed", "out of memory"),
    "CANCELLED": ("killed", "cancelled"),
    "TIMEOUT": ("killed", "time limit"),
    "DEADLINE": ("killed", "deadline"),
    "PREEMPTED": ("killed", "preempted"),
    "NODE_FAIL": ("lost", "its node failed"),
    "BOOT_FAIL": ("lost", "its node did not boot"),
}
_say_once = cache(text.say)


class ScriptReport(NamedTuple):
    """What a job's script has written to its status file. `last` is the latest event there."""

    last: str = ""
    started: float = 0
    ended: float = 0
    attempts: int = 0
    exit_code: int | None = None
    complete: bool = False
    preempted: bool = False


def read_status(job: Job) -> ScriptReport:
    status = ScriptReport()
    with suppress(OSError), open(f"{job.folder}/status", errors="replace") as file:
        for fields in map(str.split, file):
            with suppress(ValueError, IndexError):
                at, word = float(fields[1]), fields[2]
                if word == "running":
                    status = ScriptReport(word, status.started or at, 0, status.attempts + 1)
                elif word.endswith("exit"):
                    status = status._replace(last=word, ended=at, exit_code=int(fields[3]))
                elif word == "preempted":
                    status = status._replace(preempted=True)
                else:
                    status = status._replace(last=word, complete=word == "complete")
    return status


class TrueState(NamedTuple):
    state: str
    reason: str = ""
    exit_code: int | None = None


def judge(job: Job, entry: QueueEntry | None, status: ScriptReport, blocker: int = 0) -> TrueState:
    """The job's true state. `entry` is None once SLURM has forgotten; `blocker` is a failed job."""
    if entry and entry.state in _WAITING:
        held = re.search("(?i)^JobH[eo]ld|requeued.*held", entry.reason) or entry.state != "PENDING"
        reason = "" if entry.reason in ("None", "JobHeldUser") else entry.reason
        return TrueState("held" if held and entry.state != "REQUEUED" else "queued", reason)
    if entry and entry.state not in _ENDED:
        ran = entry.state != "COMPLETING" or status.last
        return TrueState("running") if ran else TrueState(job.state, job.reason)
    state, reason = _ENDED[entry.state] if entry else ("", "")
    if blocker and not status.last:
        state, reason = "skipped", f"job {blocker} did not succeed"
    elif status.complete:
        state, reason = "skipped", "already complete"
    elif status.preempted:
        state, reason = _ENDED["PREEMPTED"]
    elif status.last == "stopped-exit" and state in ("", "succeeded", "failed"):
        state, reason = "killed", "time limit" if state else "cancelled, or out of time"
    elif status.last == "exit" and not reason:
        state = "failed" if status.exit_code else "succeeded"
    elif not state and status.last == "running":
        state, reason = "lost", "SLURM has forgotten it"
    elif not state:
        state, reason = "killed", "cancelled while it waited"
    elif state == "failed" and not status.last:
        return TrueState(state, "it did not start: can its node see these folders?", CANNOT_START)
    return TrueState(state, reason, status.exit_code)


def refresh(jobs: Sequence[Job]) -> list[Job]:
    """`jobs`, with the unfinished SLURM jobs among them brought up to date by one query."""
    entries: dict[str, QueueEntry] | None = None
    try:
        entries = client.queue(os.environ)
    except TpythonError as error:
        _say_once(f"{error.cause} SLURM jobs are shown as they were last seen.")
    found, here = [], client.cluster_name(os.environ)
    for job in jobs:
        if job.host == paths.CLUSTER and records.is_active(job):
            if entries is not None and is_on(here, job):
                job = update(job, entries.get(job.slurm_id))
            elif read_status(job).last == "exit":
                job = update(job, None)
        found.append(job)
    return found


def is_on(cluster: str, job: Job) -> bool:
    return not (cluster and job.cluster) or cluster == job.cluster


def update(job: Job, entry: QueueEntry | None) -> Job:
    """Bring a record into line with SLURM's entry and with what the job's script has written."""
    status = read_status(job)
    over = not status.last and (not entry or entry.state in _ENDED)
    state, reason, exit_code = judge(job, entry, status, _blocker(job) if over else 0)
    unchanged = (state, reason, status.attempts) == (job.state, job.reason, job.attempts)
    if unchanged and not job.finished:
        return job
    fields: dict[str, Any] = {"started": status.started, "attempts": status.attempts}
    with lifecycle.own(job.id, paths.CLUSTER) as owned:
        if not owned or owned.job != job:  # Another process has seen more.
            return records.read(job.id)
        if job.finished:
            owned.clean_up()
        elif state == job.state:
            owned.update(reason=reason, **fields)
        else:
            while state not in lifecycle.ALLOWED[owned.job.state]:  # Steps that nobody saw.
                owned.move("queued" if owned.job.state == "held" else "running")
            ended = status.ended if state not in UNFINISHED else 0
            if state == "failed" and exit_code and not reason:
                fields["cause"] = cause.from_log(job, exit_code)
            if state not in UNFINISHED and job.request.log_file and (log := files.look(job.log)):
                fields["log_end"] = log.st_size  # A later run may append to it.
            owned.move(state, reason, **fields, exit_code=exit_code, ended=ended)
        return owned.job


def skip_if_blocked(job: Job) -> bool:
    """SLURM takes a job that it has forgotten, such as a cancelled array task, for a success."""
    with suppress(FileNotFoundError, store.UnreadableError):
        refresh(list(map(records.read, job.after)))
    if blocker := _blocker(job):
        with lifecycle.own(job.id, paths.CLUSTER) as owned:
            if owned:
                owned.move("skipped", f"job {blocker} did not succeed")
    return bool(blocker)


def _blocker(job: Job) -> int:
    """The first job of --after that has ended without success, or 0."""
    for job_id in sorted(set(job.after).difference(job.after_any)):
        with suppress(FileNotFoundError, store.UnreadableError):
            other = records.read(job_id)
            if other.finished and not other.succeeded:
                return job_id
            if not other.finished and (status := read_status(other)).last not in ("", "running"):
                state, _, exit_code = judge(other, None, status)
                if exit_code or state not in ("succeeded", "skipped"):
                    return job_id
    return 0
