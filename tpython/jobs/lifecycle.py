"""Change a job's state, and clean up when it ends.

An unfinished job has a marker file. Whoever holds its lock owns the job, and alone may change the
record. So a running job whose marker is unlocked has lost its keeper.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from tpython.base import locks, paths, secrets, store, text
from tpython.jobs import changes, leftovers, records, submissions
from tpython.jobs.records import UNFINISHED, Job
from tpython.jobs.submissions import Submission
from tpython.process import signals

ALLOWED = {
    "queued": {"held", "running", "failed", "killed", "lost", "skipped"},
    "held": {"queued", "killed", "lost", "skipped"},
    "running": {"queued", "held", "succeeded", "failed", "killed", "lost", "skipped"},
}


class OwnedJob:
    """The only writer of a job's state. A job stays active until its final state is on disk."""

    def __init__(self, job: Job, submission: Submission | None = None) -> None:
        """The caller holds the job's lock."""
        self.job, self.submission = job, submission
        if not submission:
            with suppress(store.UnreadableError):
                self.submission = submissions.of(job)
        self.say: Callable[[str], None] = lambda words: text.to_log(self.job.log, words)
        self.say_outcome = self.say

    def update(self, *, durable: bool = False, **fields: Any) -> None:
        """Change fields other than the state. On OSError nothing has changed."""
        records.write(job := self.job._replace(**fields), durable=durable)
        self.job = job

    def move(self, state: str, reason: str = "", **fields: Any) -> None:
        """Change the state. On OSError nothing has changed, and it can be tried again."""
        if state not in ALLOWED.get(self.job.state, ()):
            raise ValueError(f"job {self.job.id} cannot go from {self.job.state} to {state}")
        if state not in UNFINISHED:
            fields |= {"ended": fields.get("ended") or time.time(), "pid": 0, "born": ""}
        if reason or fields.get("cause"):
            known = self.job.secret_values
            if self.submission:
                known |= secrets.values_in(self.submission.context.env)
            reason = secrets.hide(reason, known)
            fields["cause"] = secrets.hide(fields.get("cause", self.job.cause), known)
        self.update(state=state, reason=reason, **fields)
        if self.job.finished:
            if self.job.has_run or self.job.host == paths.CLUSTER:
                self.say_outcome(self.job.closing_line)
            self.clean_up()
        elif self.submission:
            submissions.mark(self.submission, self.job.id, submissions.letter_of(state))

    def clean_up(self) -> None:
        """Do what follows a job's end. Safe to repeat after a crash."""
        job, submission = self.job, self.submission
        if submission:
            letter = submissions.letter_of(job.state)
            if job.has_run:
                submissions.mark(submission, job.id, letter.lower())
                leftovers.after_job(job, submission, self.say)
            if submissions.mark(submission, job.id, letter):
                if (moved := leftovers.close(submission, self.say)) and not job.request.quiet:
                    where = moved[0] if len(moved) == 1 else f"under {os.path.commonpath(moved)}"
                    self.say(
                        f"brought {text.count(len(moved), 'file')} back from the copy: {where}"
                    )
                if submissions.delete_secrets(submission.token) and submission.context.notify:
                    from tpython.jobs import notify

                    notify.of_end(job, submission)
        records.retire(job)
        changes.mention([job.id])


def kill_waiting_points(sweep: Submission, job_ids: Sequence[int], reason: str) -> list[int]:
    """End those of this host's points that nobody owns, and return their ids.

    Rewriting thousands of records is slow. So each marker takes the reason, and moves to
    `records.killed_path`, which ends the job in one step.
    """
    killed: list[int] = []
    with signals.uninterrupted(), suppress(OSError), submissions.locked_tally(sweep) as tally:
        for job_id in reversed(job_ids):
            if (fd := lock(job_id)) is None:
                continue
            try:
                if os.pread(tally, 1, at := job_id - sweep.first_id) in (b".", b"h"):
                    os.write(fd, reason.encode())
                    os.pwrite(tally, submissions.letter_of("killed").encode(), at)
                    os.rename(records.marker(job_id), records.killed_path(job_id))
                    killed.append(job_id)
            finally:
                os.close(fd)
    if killed:
        records.list_as_finished(killed)
        changes.mention(killed)
        OwnedJob(records.read(killed[-1])).clean_up()  # The sweep may be over now.
    return killed


def lock(job_id: int, host: str = "") -> int | None:
    """A descriptor that now holds the job's lock. None if it has an owner, or is over."""
    try:
        fd = os.open(records.marker(job_id, host), os.O_RDWR)
    except FileNotFoundError:
        return None
    if locks.take(fd) and os.fstat(fd).st_nlink:
        return fd
    os.close(fd)
    return None


@contextmanager
def own(job_id: int, host: str = "") -> Iterator[OwnedJob | None]:
    """Take the job's lock. Yields None if another process has it."""
    fd = lock(job_id, host)
    try:
        yield None if fd is None else OwnedJob(records.read(job_id))
    finally:
        if fd is not None:
            locks.release(fd)
