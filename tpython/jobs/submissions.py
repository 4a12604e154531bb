"""What the jobs of one submission share: the caller's surroundings, the workspace and the tally."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import NamedTuple

from tpython.base import environment, locks, paths, store
from tpython.jobs.records import Job
from tpython.model import Context, JobSpec, Workspace

# Bytes of the lock file. Jobs hold them shared; emptying and removing the workspace need them
# whole.
RUNNING, IN_USE = 0, 1
# A release that knows only version 1 must not run these jobs: it would not serve their code.
_VERSION_IN_PLACE = 2


class Submission(NamedTuple):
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

    @property
    def folder(self) -> str:
        return paths.submission(self.token)

    @property
    def ids(self) -> range:
        return range(self.first_id, self.first_id + self.size)

    def spec_of(self, job: Job) -> JobSpec:
        return JobSpec(
            job.request, job.program, self.context, job.after, None, job.point, job.after_any
        )


class _Secrets(NamedTuple):
    env: dict[str, str]
    notify: tuple[str, ...] = ()


def write(submission: Submission, *, durable: bool, held: bool = False) -> None:
    folder, context = paths.private(submission.folder), submission.context
    plain, secret = environment.split_secrets(context.env)
    store.write(
        f"{folder}/secrets.json", {"env": secret, "notify": context.notify}, durable=durable
    )
    store.write_bytes(f"{folder}/tally", (b"h" if held else b".") * submission.size)
    stored = submission._replace(
        context=context._replace(env=plain, notify=(), policy=None), secret_names=tuple(secret)
    )
    in_place = submission.workspace and submission.workspace.in_place
    version = _VERSION_IN_PLACE if in_place else store.VERSION
    store.write(f"{folder}/submission.json", store.pack(stored), durable=durable, version=version)


def read(token: str) -> Submission:
    """With its secrets, while it still has them. Raises UnreadableError."""
    path = f"{paths.submission(token)}/submission.json"
    try:
        stored = store.load(Submission, path, _VERSION_IN_PLACE)
    except FileNotFoundError:
        raise store.damaged(path) from None
    try:
        secrets = store.load(_Secrets, f"{paths.submission(token)}/secrets.json")
    except FileNotFoundError:
        return stored
    env = stored.context.env | secrets.env
    return stored._replace(context=stored.context._replace(env=env, notify=secrets.notify))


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


def delete_secrets(token: str) -> bool:
    """Delete secrets.json. Return False if it was already gone."""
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


def mark(submission: Submission, job_id: int, letter: str) -> bool:
    """Write a job's letter into the tally. Returns whether the whole submission is now over.

    A final state's letter is in lower case until the job has been cleaned up.
    """
    at = job_id - submission.first_id
    with suppress(OSError), open(f"{submission.folder}/tally", "r+b", buffering=0) as file:
        locks.take(file.fileno(), wait=True)  # On NFS, a lock is what keeps caches in step.
        os.pwrite(file.fileno(), letter.encode(), at)
        nearby = os.pread(file.fileno(), 64, max(0, at - 32))
        locks.release(os.dup(file.fileno()))
        return nearby.isalpha() and nearby.isupper() and is_over(submission.token)
    return False


def tally(token: str) -> str:
    with suppress(OSError), open(f"{paths.submission(token)}/tally", "rb") as file:
        return file.read().decode("ascii", "replace")
    return ""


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
