"""Tell this host's dispatcher what has changed, and start it if it is not there."""

from __future__ import annotations

import os
import signal
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

from tpython.base import environment, locks, paths, runtime, secrets, store
from tpython.process import tree


def folder() -> str:
    return f"{paths.host()}/queue"


def changes_path() -> str:
    """Lists the jobs that have changed. It exists for as long as a dispatcher is wanted."""
    return f"{folder()}/changes"


def lock_path(host: str = "") -> str:
    return f"{paths.host(host)}/dispatcher.lock"


def boot_path(host: str = "") -> str:
    """Says on which kernel the host's jobs were queued. See crashes.py."""
    return f"{paths.host(host)}/boot"


def reasons_path() -> str:
    return f"{paths.host()}/reasons.json"


def announce(job_ids: Collection[int]) -> None:
    """Tell the dispatcher of these jobs, and start it if need be."""
    paths.private(folder())
    _append(job_ids, os.O_CREAT)
    _note_boot()
    if job_ids:
        replace_other_build()
    revive()


@cache
def _note_boot() -> None:
    with suppress(OSError):
        store.write_bytes(boot_path(), tree.boot_id().encode())


def expect() -> None:
    """Make sure of a dispatcher, for jobs that wait or are about to be announced."""
    with suppress(OSError):
        announce([])


def mention(job_ids: Iterable[int]) -> None:
    """Tell the dispatcher that these jobs have changed, if one is wanted at all."""
    with suppress(OSError):
        _append(job_ids, 0)


def _append(job_ids: Iterable[int], flags: int) -> None:
    with open(
        os.open(changes_path(), os.O_WRONLY | os.O_APPEND | flags, 0o600), "wb", buffering=0
    ) as file:
        file.write("".join(f"{job_id}\n" for job_id in job_ids).encode())


def _dispatcher_pid() -> int:
    with suppress(OSError, ValueError), open(lock_path(), "rb", buffering=0) as file:
        return int(file.read(32))
    return 0


def has_dispatcher() -> bool:
    return not tree.is_dying(_dispatcher_pid()) and locks.path_is_held(lock_path())


def _dispatcher_program(pid: int) -> str:
    """The file that a dispatcher runs. Empty if the pid is another process's by now."""
    words = tree.words_of(pid)
    with suppress(OSError):
        files = (os.path.realpath(entry) for entry in os.scandir(f"/proc/{pid}/fd"))
        if words[2:] == ["_step", "dispatch"] and os.path.realpath(lock_path()) in files:
            return words[1]
    return ""


def replace_other_build() -> None:
    """Kill a dispatcher that is not of the installed build. It holds nothing of its own."""
    if runtime.STARTED_FROM_COPY or not (program := _dispatcher_program(pid := _dispatcher_pid())):
        return
    runtime.enter()
    if program != runtime.path_of("__main__.py"):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def idle_reason() -> str:
    """Why a job waits for which the dispatcher has given no reason."""
    if tree.is_stopped(pid := _dispatcher_pid()):
        return f"the dispatcher (pid {pid}) is stopped; kill it, and another takes over"
    return "about to start"


def revive() -> None:
    """Start a dispatcher if one is wanted and missing, and wake one that has been stopped."""
    if not os.path.exists(changes_path()):
        return
    if has_dispatcher():
        if tree.is_stopped(pid := _dispatcher_pid()) and _dispatcher_program(pid):
            os.kill(pid, signal.SIGCONT)
        return
    import subprocess

    runtime.enter()
    env, _ = secrets.split(environment.of_caller())
    for name in (environment.JOB_ID, environment.RUN_TAG):
        env.pop(name, None)
    with open(f"{paths.host()}/dispatcher.log", "ab") as log, _lock_to_hand_on() as lock:
        subprocess.Popen(
            paths.step("dispatch"),
            env=env,
            cwd="/",
            stdin=subprocess.DEVNULL if lock is None else lock,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


@contextmanager
def _lock_to_hand_on() -> Iterator[int | None]:
    """A dispatcher that holds its lock from birth keeps others from starting one meanwhile."""
    fd = locks.open_file(lock_path())
    try:
        yield fd if locks.take(fd) else None
    finally:
        os.close(fd)


def handed_lock() -> int:
    """For the dispatcher: its lock file, which may be locked for it already."""
    fd = locks.open_file(lock_path())
    if os.path.sameopenfile(0, fd):
        os.dup2(0, fd, inheritable=False)
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
    return fd


def reasons() -> dict[str, str]:
    """Why jobs wait, as the dispatcher last saw it, by submission."""
    with suppress(OSError, store.UnreadableError):
        return dict(store.read(reasons_path()).get("reasons", {}))
    return {}
