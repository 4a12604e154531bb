"""Store a submission and its jobs: all of them, or none."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain

from tpython.base import locks, paths, text
from tpython.base.errors import from_os
from tpython.jobs import records, recovery, saved_code, submissions
from tpython.jobs.records import Job
from tpython.jobs.submissions import Submission
from tpython.launch import code
from tpython.model import JobSpec
from tpython.process import log, signals
from tpython.workspace import closing, experiment
from tpython.workspace.copy_mode.manifest import stale_path

_SYNC_EACH_UP_TO = 50


class Draft:
    """Jobs with ids, frozen code and records, which count for nothing until `commit`.

    Only the first job is kept in memory.
    """

    def __init__(
        self, submission: Submission, spec: JobSpec, on_commit: Callable[[Submission], object]
    ) -> None:
        self.submission, self.spec, self.on_commit = submission, spec, on_commit
        self.first = self._job(submission.first_id, spec)
        self.durable = spec.request.queue or spec.request.slurm
        self.notes: list[str] = []

    def _job(self, job_id: int, spec: JobSpec) -> Job:
        submission = self.submission
        job = Job(
            job_id,
            submission.host,
            submission.token,
            spec.request,
            spec.program,
            "held" if spec.request.hold else "queued",
        )
        return job._replace(
            submitted=time.time(),
            after=spec.after,
            after_any=spec.after_any,
            point=spec.point,
            values=spec.values,
            log=job.default_log,
        )

    def fill(self, others: Iterable[JobSpec]) -> None:
        spec, submission = self.spec, self.submission
        if spec.program.experiment:
            experiment.create(spec.program.experiment)
        source = code.source_of(spec) if spec.request.new_dir else None
        paths.private(f"{paths.home()}/jobs")
        os.mkdir(self.first.folder, 0o700)
        self._check_log(self.first)
        if submission.size > 1:  # If we are killed, `clean` finds the records through this.
            submissions.write(submission, durable=False)
        for job_id, other in zip(submission.ids[1:], others, strict=True):
            os.mkdir(paths.job(job_id), 0o700)
            self.write(job := self._job(job_id, other))
            if job.log != self.first.log:
                self._check_log(job)
            source = source and code.with_files_of(other, source)
        workspace = source and code.freeze_for(spec, source, submission.token)
        self.submission = submission._replace(workspace=workspace)
        if workspace:
            saved_code.prune(spec.context.settings.saved_code_cap, self.submission)
        self.notes += code.notes_on(workspace, spec.program)
        for then, today in filter(None, map(stale_path, spec.request.args)):
            self.notes.append(f"{then} is in a frozen copy that has gone. It is now {today}")

    def _check_log(self, job: Job) -> None:
        is_pattern = "%" in job.log and job.host == paths.CLUSTER
        if not (is_pattern or paths.inside(job.log, job.folder)):
            os.close(log.open_log(job.log))

    def jobs(self) -> Iterator[Job]:
        return chain([self.first], map(records.read, self.submission.ids[1:]))

    def write(self, job: Job) -> None:
        """Store a job's record, or a later form of it."""
        records.write(job, durable=self.durable and self.submission.size <= _SYNC_EACH_UP_TO)
        if job.id == self.first.id:
            self.first = job

    def commit(self) -> int:
        """Make the jobs count.

        Returns the first one's lock if it runs in the foreground, else -1.
        """
        self.write(self.first)
        submissions.write(self.submission, durable=self.durable, held=self.spec.request.hold)
        if not self.first.foreground:  # Otherwise the keeper does this, after the start.
            saved_code.record_edits(self.submission)
            for note in self.notes:
                text.say(note)
        with signals.uninterrupted():
            self.on_commit(self.submission)
            paths.private(f"{paths.host(self.submission.host)}/active")
            if self.first.foreground:
                return records.activate_locked(self.first)
            for job_id in self.submission.ids:
                os.close(locks.open_file(records.marker(job_id, self.submission.host)))
        return -1

    def discard(self) -> None:
        for job_id in self.submission.ids:
            with suppress(FileNotFoundError):
                os.unlink(records.marker(job_id, self.submission.host))
            paths.remove_tree(paths.job(job_id))
        if self.submission.workspace:
            closing.discard(self.submission.workspace)
        paths.remove_tree(self.submission.folder)


@contextmanager
def draft(
    submission: Submission,
    first: JobSpec,
    others: Iterable[JobSpec],
    on_commit: Callable[[Submission], object],
) -> Iterator[Draft]:
    """Take back all that was made, unless the body ends without an error."""
    recovery.settle_crashed()
    made, lock = Draft(submission, first, on_commit), None
    try:
        lock = submissions.enter(submission.token, submissions.IN_USE)  # It is no leftover.
        made.fill(others)
        yield made
    except BaseException as error:
        made.discard()
        if isinstance(error, OSError):
            raise from_os(error, f"write {error.filename or paths.home()}") from None
        raise
    finally:
        if lock is not None:
            locks.release(lock)
