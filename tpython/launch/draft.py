"""Store a submission and its jobs: all of them, or none."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import TYPE_CHECKING

from tpython.base import files, locks, paths, text
from tpython.base.errors import from_os
from tpython.jobs import crashes, records, saved_code, submissions
from tpython.jobs.records import Job
from tpython.jobs.submissions import Submission
from tpython.launch import code
from tpython.model import JobSpec, Policy, Workspace
from tpython.process import log, signals
from tpython.workspace import closing, experiment
from tpython.workspace.copy_mode.manifest import stale_path

if TYPE_CHECKING:
    from tpython.workspace.freeze import Source

_SYNC_EACH_UP_TO = 50
OnCommit = Callable[[Submission], object]


class _CodeToFreeze:
    """What a submission must freeze. Jobs share a workspace if it would be the same for each."""

    def __init__(self) -> None:
        self.sources: list[tuple[JobSpec, Source | None]] = []
        self._by_launch: dict[Hashable, int] = {}
        self._by_project: dict[Hashable, int] = {}

    def add(self, spec: JobSpec) -> int:
        """Returns the number of the job's workspace."""
        request = spec.request
        how = (request.new_dir, request.cwd, request.remove_temp_dir, request.fresh_code)
        how_and_env = (*how, request.shell, request.conda_env, request.python)
        launch = (how_and_env, spec.saved, spec.context.cwd, spec.program.script)
        if launch not in self._by_launch:  # Finding the project takes system calls.
            source = code.source_of(spec) if request.new_dir else None
            project = source and (how_and_env, source.root, source.saved, spec.context.settings)
            if project not in self._by_project:
                self._by_project[project] = len(self.sources)
                self.sources.append((spec, source))
            self._by_launch[launch] = self._by_project[project]
        number = self._by_launch[launch]
        first, source = self.sources[number]
        self.sources[number] = first, source and code.with_files_of(spec, source)
        return number


class Draft:
    """Jobs with ids, frozen code and records, which nothing runs or lists until `commit`.

    Only the first job is kept in memory.
    """

    def __init__(self, submission: Submission, spec: JobSpec, on_commit: OnCommit | None) -> None:
        self.submission, self.spec, self.on_commit = submission, spec, on_commit
        self.first = self._job(submission.first_id, spec)
        self.durable = spec.request.queue or spec.request.slurm
        self.notes: list[str] = []
        self._contexts = {_context_key(spec): 0}
        self._policies: list[Policy | None] = [spec.context.policy]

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
            **spec.of_point,
        )

    def fill(self, others: Iterable[JobSpec]) -> None:
        spec, submission = self.spec, self.submission
        if spec.program.experiment:
            experiment.create(spec.program.experiment)
        to_freeze = _CodeToFreeze()
        to_freeze.add(spec)
        paths.private(f"{paths.home()}/jobs")
        os.mkdir(self.first.folder, 0o700)
        self._check_log(self.first)
        if submission.size > 1:  # If we are killed, `clean` finds the records through this.
            submissions.write(submission, durable=False)
        for job_id, other in zip(submission.ids[1:], others, strict=True):
            os.mkdir(paths.job(job_id), 0o700)
            job = self._job(job_id, other)
            self.write(
                job._replace(context=self._store_context(other), workspace=to_freeze.add(other))
            )
            if job.log != self.first.log:
                self._check_log(job)
        self._freeze(to_freeze)
        self.notes += code.notes_on(self.submission.workspace, spec.program)
        for then, today in filter(None, map(stale_path, spec.request.args)):
            self.notes.append(f"{then} is in a frozen copy that has gone. It is now {today}")

    def _store_context(self, spec: JobSpec) -> int:
        """Store the job's context, unless an earlier job has the same. Returns its number."""
        if (key := _context_key(spec)) not in self._contexts:
            number = self._contexts[key] = len(self._contexts)
            durable = self.durable and number <= _SYNC_EACH_UP_TO
            submissions.write_context(self.submission.token, number, spec.context, durable=durable)
            self._policies.append(spec.context.policy)
            self.submission = self.submission._replace(contexts=number + 1)
        return self._contexts[key]

    def _freeze(self, to_freeze: _CodeToFreeze) -> None:
        token = self.submission.token
        made: list[Workspace | None] = []
        for spec, source in to_freeze.sources:
            name = f"{token}-code{len(made)}" if made else token
            made.append(source and code.freeze_for(spec, source, name))
            # After each one, so that `discard` finds them all.
            several = tuple(made) if len(made) > 1 else ()
            self.submission = self.submission._replace(workspace=made[0], workspaces=several)
        if any(made):
            for own in self.submission.with_each_workspace() if self.submission.sweep else ():
                saved_code.identity_of(own)  # Before the code can be pruned.
            saved_code.prune(self.spec.context.settings.saved_code_cap, self.submission)

    def submission_of(self, job: Job) -> Submission:
        """The submission with this job's own context and workspace."""
        own = submissions.as_seen_by(job, self.submission)
        return own._replace(context=own.context._replace(policy=self._policies[job.context]))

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
        """Make the jobs active. Returns the lock of a job in the foreground, or else -1."""
        self.write(self.first)
        submissions.write(self.submission, durable=self.durable, held=self.spec.request.hold)
        if not self.first.foreground:  # Otherwise the keeper does this, after the start.
            for own in self.submission.with_each_workspace():
                saved_code.record_edits(own)
            for note in self.notes:
                text.say(note)
        with signals.uninterrupted():
            if self.on_commit:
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
        for workspace in self.submission.all_workspaces:
            closing.discard(workspace)
        paths.remove_tree(self.submission.folder)


def _context_key(spec: JobSpec) -> Hashable:
    """All that can make the contexts of one submission differ."""
    request, context = spec.request, spec.context
    chosen = tuple((name, context.env.get(name)) for name in request.env)
    return context.cwd, request.shell, request.conda_env, request.python, chosen, context.notify


@contextmanager
def draft(
    submission: Submission,
    first: JobSpec,
    others: Iterable[JobSpec],
    on_commit: OnCommit | None,
) -> Iterator[Draft]:
    """Take back all that was made, unless the body ends without an error."""
    crashes.settle_crashed()
    made, lock = Draft(submission, first, on_commit), None
    mark = submissions.draft_mark(submission.token)
    try:
        lock = submissions.enter(submission.token, submissions.IN_USE)  # Keeps `clean` away.
        paths.private(os.path.dirname(mark))
        files.write(mark)
        made.fill(others)
        yield made
    except BaseException as error:
        made.discard()
        if isinstance(error, OSError):
            raise from_os(error, f"write {error.filename or paths.home()}") from None
        raise
    finally:
        if lock is not None:
            files.attempt(os.unlink, mark)
            locks.release(lock)
