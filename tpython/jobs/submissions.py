"""What the jobs of one submission share: the caller's surroundings, the workspace and the tally."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from tpython import environment, locks, paths, store
from tpython.environment import Env
from tpython.settings import Settings
from tpython.workspace.layout import Workspace

# Bytes of the lock file. Jobs hold them shared; emptying and removing the workspace need them
# whole.
RUNNING, IN_USE = 0, 1
_PENDING = b"."
# A release that knows only version 1 must not run these jobs: it would not serve their code.
_VERSION_IN_PLACE = 2


class Context(NamedTuple):
    """The caller, at submission. `env` and `notify` hold secrets, which are stored apart."""

    cwd: str
    env: Env
    settings: Settings
    umask: int = 0o022
    allowed_cpus: str = ""
    open_files: int = 0
    notify: tuple[str, ...] = ()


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


def write(submission: Submission, *, durable: bool) -> None:
    folder, context = paths.private(submission.folder), submission.context
    plain, secret = environment.split_secrets(context.env)
    store.write(
        f"{folder}/secrets.json", {"env": secret, "notify": context.notify}, durable=durable
    )
    store.write_bytes(f"{folder}/tally", _PENDING * submission.size)
    stored = submission._replace(
        context=context._replace(env=plain, notify=()), secret_names=tuple(secret)
    )
    in_place = submission.workspace and submission.workspace.in_place
    version = _VERSION_IN_PLACE if in_place else store.VERSION
    store.write(f"{folder}/submission.json", store.pack(stored), durable=durable, version=version)


def read(token: str) -> Submission:
    """With its secrets, while it still has them. Raises UnreadableError."""
    path = f"{paths.submission(token)}/submission.json"
    try:
        data = store.read(path, _VERSION_IN_PLACE)
    except FileNotFoundError:
        raise store.damaged(path) from None
    secrets: store.Json = {}
    with suppress(FileNotFoundError):
        secrets = store.read(f"{paths.submission(token)}/secrets.json")
    with store.understanding(path):
        stored = data["context"]
        context = store.unpack(
            Context,
            stored,
            settings=store.unpack(Settings, stored["settings"]),
            env=stored["env"] | secrets.get("env", {}),
            notify=tuple(secrets.get("notify", ())),
        )
        workspace = store.unpack(Workspace, data["workspace"]) if "workspace" in data else None
        return store.unpack(Submission, data, context=context, workspace=workspace)


def forget_secrets(token: str) -> bool:
    """True for the one caller that removed them."""
    try:
        os.unlink(f"{paths.submission(token)}/secrets.json")
    except FileNotFoundError:
        return False
    return True


def open_lock(token: str) -> int:
    return locks.open_file(f"{paths.private(paths.submission(token))}/lock")


def enter(token: str, byte: int) -> int:
    """A descriptor that holds `byte` along with the other jobs."""
    fd = open_lock(token)
    locks.take(fd, wait=True, shared=True, byte=byte)
    return fd


@contextmanager
def alone_with(token: str, byte: int) -> Iterator[bool]:
    fd = open_lock(token)
    try:
        yield locks.take(fd, byte=byte)
    finally:
        locks.release(fd)


def mark(submission: Submission, job_id: int, letter: str) -> None:
    """One letter for each job: the first of its state, in lower case until all is cleared up."""
    with (
        suppress(FileNotFoundError),
        open(f"{submission.folder}/tally", "r+b", buffering=0) as file,
    ):
        locks.take(file.fileno(), wait=True)  # On NFS, a lock is what keeps caches in step.
        os.pwrite(file.fileno(), letter.encode(), job_id - submission.first_id)
        locks.release(os.dup(file.fileno()))


def tally(token: str) -> str:
    with suppress(OSError), open(f"{paths.submission(token)}/tally", "rb") as file:
        return file.read().decode("ascii", "replace")
    return ""


def letter_of(state: str) -> str:
    return "X" if state == "skipped" else state[0].upper()


def is_over(token: str) -> bool:
    letters = tally(token)
    return letters.isalpha() and letters.isupper()


BRAKE_REASON = "the sweep's first five points all failed"


def must_brake(token: str) -> bool:
    """True once, if a sweep's first five points to finish have all failed."""
    letters = tally(token).upper()
    if letters.count("F") < 5 or "S" in letters or "X" in letters:
        return False
    try:
        os.close(os.open(f"{paths.submission(token)}/braked", os.O_CREAT | os.O_EXCL, 0o600))
    except OSError:
        return False
    return True


def has_braked(token: str) -> bool:
    return os.path.exists(f"{paths.submission(token)}/braked")
