"""What the jobs of one submission share: the caller's surroundings, the workspace and the tally."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import NamedTuple

from tpython.base import locks, paths, runtime, secrets, store, typed_json
from tpython.jobs.records import Job
from tpython.model import Context, JobSpec, Workspace

# Bytes of the lock file. Jobs hold them shared; emptying and removing the workspace need them
# whole.
RUNNING, IN_USE = 0, 1


class Submission(NamedTuple):
    """`context` and `workspace` are the first job's. For any other job's, see `of`."""

    token: str
    context: Context
    host: str = ""
    first_id: int = 0
    size: int = 1
    workspace: Workspace | None = None
    sweep: str = ""
    max_parallel: int = 0
    completed_flag: str = ""
    secret_names: tuple[str, ...] = ()
    contexts: int = 1  # How many different ones its jobs have.
    workspaces: tuple[Workspace | None, ...] = ()  # Only if its jobs do not all share one.
    metrics_from: str = ""  # Where its points write their metrics. See jobs/written_files.py.

    @property
    def folder(self) -> str:
        return paths.submission(self.token)

    @property
    def ids(self) -> range:
        return range(self.first_id, self.first_id + self.size)

    @property
    def all_workspaces(self) -> list[Workspace]:
        return list(filter(None, self.workspaces or [self.workspace]))

    def with_each_workspace(self) -> list[Submission]:
        return [self._replace(workspace=workspace) for workspace in self.all_workspaces]

    def spec_of(self, job: Job) -> JobSpec:
        return JobSpec(
            job.request,
            job.program,
            self.context,
            job.after,
            None,
            job.point,
            job.after_any,
            job.values,
        )


class _Secrets(NamedTuple):
    env: dict[str, str]
    notify: tuple[str, ...] = ()


class _StoredContext(NamedTuple):
    context: Context
    secret_names: tuple[str, ...] = ()


def _put_secrets_aside(context: Context, path: str, *, durable: bool) -> _StoredContext:
    plain, secret = secrets.split(context.env)
    store.write(path, {"env": secret, "notify": context.notify}, durable=durable)
    return _StoredContext(context._replace(env=plain, notify=(), policy=None), tuple(secret))


def _with_secrets(context: Context, path: str) -> Context:
    try:
        kept = store.load(_Secrets, path)
    except FileNotFoundError:
        return context
    return context._replace(env=context.env | kept.env, notify=kept.notify)


def write(submission: Submission, *, durable: bool, held: bool = False) -> None:
    folder = paths.private(submission.folder)
    plain, names = _put_secrets_aside(submission.context, f"{folder}/secrets.json", durable=durable)
    store.write_bytes(f"{folder}/tally", (b"h" if held else b".") * submission.size)
    runtime.keep_for(folder)
    stored = submission._replace(context=plain, secret_names=names)
    store.write(f"{folder}/submission.json", typed_json.encode(stored), durable=durable)


def write_context(token: str, number: int, context: Context, *, durable: bool) -> None:
    """Store a context that is not the first job's."""
    aside, contexts = (
        paths.private(f"{paths.submission(token)}/{name}") for name in ("secrets", "contexts")
    )
    stored = _put_secrets_aside(context, f"{aside}/{number}.json", durable=durable)
    store.write(f"{contexts}/{number}.json", typed_json.encode(stored), durable=durable)


def read(token: str) -> Submission:
    """With its secrets, while it still has them. Raises UnreadableError."""
    path = f"{paths.submission(token)}/submission.json"
    try:
        stored = store.load(Submission, path)
    except FileNotFoundError:
        raise store.damaged(path) from None
    aside = f"{paths.submission(token)}/secrets.json"
    return stored._replace(context=_with_secrets(stored.context, aside))


def of(job: Job) -> Submission:
    """The job's submission, with the job's own context and workspace. Raises UnreadableError."""
    return as_seen_by(job, read_cached(job.submission))


def as_seen_by(job: Job, submission: Submission) -> Submission:
    if submission.workspaces:
        submission = submission._replace(workspace=submission.workspaces[job.workspace])
    if not job.context:
        return submission
    context, secret_names = _read_context(submission.folder, job.context)
    return submission._replace(context=context, secret_names=secret_names)


@lru_cache(maxsize=64)
def _read_context(folder: str, number: int) -> _StoredContext:
    path = f"{folder}/contexts/{number}.json"
    try:
        stored = store.load(_StoredContext, path)
    except FileNotFoundError:
        raise store.damaged(path) from None
    return stored._replace(context=_with_secrets(stored.context, f"{folder}/secrets/{number}.json"))


def amend(token: str, **fields: object) -> None:
    """Change some of a stored submission's plain fields, and keep its version."""
    with open(path := f"{paths.submission(token)}/submission.json", "rb") as file:
        store.write(path, json.load(file) | fields, durable=True)


def read_cached(token: str) -> Submission:
    """For a process that handles many jobs of one submission."""
    with suppress(OSError):
        info = os.stat(f"{paths.submission(token)}/submission.json")
        return _read_once(token, info.st_ino, info.st_mtime_ns)
    return read(token)


@lru_cache(maxsize=8)
def _read_once(token: str, *_form: int) -> Submission:
    return read(token)


def read_if_whole(token: str) -> Submission | None:
    with suppress(store.UnreadableError):
        return read_cached(token)
    return None


def draft_mark(token: str) -> str:
    """This file exists while the submission is being made, and stays if that is killed."""
    return f"{paths.host()}/drafts/{token}"


def delete_secrets(token: str) -> bool:
    """Returns False if they were already gone."""
    paths.remove_tree(f"{paths.submission(token)}/secrets")
    try:
        os.unlink(f"{paths.submission(token)}/secrets.json")
    except FileNotFoundError:
        return False
    return True


def open_lock(token: str) -> int:
    return locks.open_file(f"{paths.private(paths.submission(token))}/lock")


def enter(token: str, byte: int) -> int:
    """Take a shared lock on `byte`, and return its descriptor."""
    fd = open_lock(token)
    locks.take(fd, wait=True, shared=True, byte=byte)
    return fd


@contextmanager
def alone_with(token: str, byte: int) -> Iterator[bool]:
    """Take the whole lock on `byte`. Yields False if a job holds it."""
    fd = open_lock(token)
    try:
        yield locks.take(fd, byte=byte)
    finally:
        locks.release(fd)


@contextmanager
def locked_tally(submission: Submission) -> Iterator[int]:
    """The tally's descriptor, for writing. On NFS, a lock is what keeps caches in step."""
    fd = os.open(f"{submission.folder}/tally", os.O_RDWR)
    try:
        locks.take(fd, wait=True)
        yield fd
    finally:
        locks.release(fd)


def mark(submission: Submission, job_id: int, letter: str) -> bool:
    """Write a job's letter into the tally. Returns whether the whole submission is now over.

    A final state's letter is in lower case until the job has been cleaned up.
    """
    at = job_id - submission.first_id
    with suppress(OSError):
        with locked_tally(submission) as fd:
            os.pwrite(fd, letter.encode(), at)
            nearby = os.pread(fd, 64, max(0, at - 32))
        return nearby.isalpha() and nearby.isupper() and is_over(submission.token)
    return False


def tally(token: str) -> str:
    with suppress(OSError), open(f"{paths.submission(token)}/tally", "rb") as file:
        return file.read().decode("ascii", "replace")
    return ""


def has_ended(submission: Submission, job_id: int) -> bool:
    """Whether the job's processes have gone. The tally says so before the record does."""
    at = job_id - submission.first_id
    return tally(submission.token)[at : at + 1] not in ("", ".", "h", "r")


def last_change(token: str) -> float:
    with suppress(OSError):
        return os.path.getmtime(f"{paths.submission(token)}/tally")
    return 0


def letter_of(state: str) -> str:
    return {"queued": ".", "held": "h", "running": "r", "skipped": "X"}.get(state, state[0].upper())


def summary(letters: str) -> str:
    """As in `3 succeeded, 1 failed`."""
    states = ("succeeded", "failed", "killed", "lost", "skipped")
    found = ((letters.count(letter_of(state)), state) for state in states)
    return ", ".join(f"{number:,} {state}" for number, state in found if number)


def is_over(token: str) -> bool:
    letters = tally(token)
    return letters.isalpha() and letters.isupper()


BRAKE_REASON = "the sweep's first five points all failed"


def must_brake(token: str) -> bool:
    """True once, if a sweep's first five points to finish have all failed."""
    letters = tally(token).upper()
    if "S" in letters or "X" in letters or letters.count("F") < 5:
        return False
    try:
        os.close(os.open(f"{paths.submission(token)}/braked", os.O_CREAT | os.O_EXCL, 0o600))
    except OSError:
        return False
    return True


def has_braked(token: str) -> bool:
    return os.path.exists(f"{paths.submission(token)}/braked")
