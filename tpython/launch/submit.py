"""Store a submission and its jobs: all of them, or none."""

from __future__ import annotations

import os
import shutil
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from tpython import locks, paths, text
from tpython.command.program import Program
from tpython.errors import from_os
from tpython.jobs import code as saved_code
from tpython.jobs import ending, records, submissions
from tpython.jobs.records import Job
from tpython.jobs.submissions import Context, Submission
from tpython.launch import code
from tpython.process import log, signals
from tpython.request import Request
from tpython.workspace import experiment
from tpython.workspace.copy_mode.manifest import stale_path
from tpython.workspace.layout import Workspace

_SYNC_EACH_UP_TO = 50


class Draft:
    """A submission in the making. `drafting` takes back whatever it made if it is not finished."""

    def __init__(self, context: Context, host: str) -> None:
        self.submission = Submission(paths.token(), context, host)
        self.jobs: list[Job] = []
        self.notes: list[str] = []

    def add(
        self,
        ids: Sequence[int],
        commands: Sequence[tuple[Request, Program]],
        *,
        saved: Workspace | None = None,
        after: Sequence[int] = (),
    ) -> None:
        """Freeze the code, and make a job of each command. Nothing is stored yet."""
        request, program = commands[0]
        context, workspace = self.submission.context, None
        if program.experiment:
            experiment.create(program.experiment)
        if request.new_dir:
            source = code.source_of(commands, context, saved)
            workspace = code.freeze_for(request, source, context, self.submission.token, after)
        self.submission = self.submission._replace(
            first_id=ids[0], size=len(ids), workspace=workspace
        )
        if workspace:
            saved_code.prune(context.settings.saved_code_cap, self.submission)
        self.notes += code.notes_on(workspace, program)
        for then, today in filter(None, map(stale_path, request.args)):
            self.notes.append(f"{then} is in a frozen copy that has gone. It is now {today}")
        now = time.time()
        for job_id, (request, program) in zip(ids, commands, strict=True):
            job = Job(job_id, self.submission.host, self.submission.token, request, program)
            state = "held" if request.hold else "queued"
            self.jobs.append(
                job._replace(state=state, submitted=now, after=tuple(after), log=log_of(job))
            )

    def store(self, *, durable: bool) -> None:
        """Write the records. They count for nothing until they are activated."""
        submissions.write(self.submission, durable=durable)
        paths.private(f"{paths.home()}/jobs")
        for job in self.jobs:
            os.mkdir(job.folder, 0o700)
            records.write(job, durable=durable and len(self.jobs) <= _SYNC_EACH_UP_TO)
        for path in {job.log for job in self.jobs if not paths.inside(job.log, job.folder)}:
            if "%" not in path or self.submission.host != paths.CLUSTER:
                os.close(log.open_log(path))

    def discard(self) -> None:
        for job in self.jobs:
            with suppress(FileNotFoundError):
                os.unlink(records.marker(job.id, job.host))
            shutil.rmtree(job.folder, ignore_errors=True)
        if self.submission.workspace:
            from tpython.workspace import freeze

            freeze.discard(self.submission.workspace)
        shutil.rmtree(self.submission.folder, ignore_errors=True)


def log_of(job: Job) -> str:
    return job.request.log_file or f"{job.program.experiment or job.folder}/log.txt"


@contextmanager
def drafting(context: Context, host: str = "") -> Iterator[Draft]:
    ending.settle_crashed()
    draft, lock = Draft(context, host or paths.hostname()), None
    try:
        # Tells `clean` that the submission is not a leftover.
        lock = submissions.enter(draft.submission.token, submissions.IN_USE)
        yield draft
    except BaseException as error:
        draft.discard()
        if isinstance(error, OSError):
            raise from_os(error, f"write {error.filename or paths.home()}") from None
        raise
    finally:
        if lock is not None:
            locks.release(lock)


@contextmanager
def uninterrupted() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals.ENDING)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def store_for_later(draft: Draft) -> None:
    """Store jobs that start in the background, with their diff against the commit."""
    draft.store(durable=True)
    saved_code.record_edits(draft.submission)
    for note in draft.notes:
        text.say(note)


def activate(draft: Draft) -> None:
    """Hand stored jobs to the dispatcher."""
    from tpython.jobs import queue

    paths.private(queue.folder())
    # First, so that a crash in between leaves a queue that the next command revives.
    os.close(locks.open_file(queue.changes_path()))
    for job in draft.jobs:
        records.activate(job)
    queue.announce(job.id for job in draft.jobs)
