"""`tpython _step NAME ...`: what tpython's own scripts and processes call. Not for users."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from tpython.base import environment, paths, store, text
from tpython.base.errors import CANNOT_START, usage

if TYPE_CHECKING:
    from tpython.model import Workspace
    from tpython.workspace.job_files import JobFiles


def run(words: list[str]) -> int:
    if not words or words[0] not in _STEPS:
        raise usage("_step is for tpython's own scripts.", "See `tpython --help`.")
    return _STEPS[words[0]](*words[1:]) or 0


def _freeze(source: str, at_the_end: str, shell: str) -> None:
    """Make a private copy of the project for a script, and print its folder."""
    print(_workspace(source, at_the_end, shell, in_place=False).folder)


def _snapshot(source: str, at_the_end: str, programs: str, shell: str) -> None:
    """Freeze the code for a script that runs in the project, and print its workspace."""
    workspace = _workspace(source, at_the_end, shell, in_place=True)
    _files_of(workspace).begin(runs_programs=programs != "python")
    print(workspace.folder)


def _workspace(source: str, at_the_end: str, shell: str, *, in_place: bool) -> Workspace:
    from tpython.config import settings
    from tpython.control.clean import OWNER_FILE
    from tpython.jobs import saved_code
    from tpython.process import tree
    from tpython.workspace import freeze

    chosen = settings.load(os.getcwd()).settings
    use = freeze.Use(paths.token(), environment.of_caller(), in_place, at_the_end == "keep")
    workspace = freeze.freeze(store.unpack(freeze.Source, json.loads(source)), chosen, use)
    owner = f"{paths.hostname()} {shell} {tree.birth(int(shell))}\n"
    store.write_bytes(f"{workspace.folder}/{OWNER_FILE}", owner.encode())
    saved_code.prune(chosen.saved_code_cap)
    return workspace


def _files_of(workspace: Workspace) -> JobFiles:
    from tpython.workspace.job_files import JobFiles

    job = os.environ.get(environment.JOB_ID) or os.path.basename(workspace.folder)
    return JobFiles(workspace, job)


def _finish(folder: str) -> int:
    from tpython.workspace import closing

    workspace = closing.read(folder)
    if workspace.in_place:
        _files_of(workspace).end(text.say)
        if workspace.kept_code:
            text.say(f"the job's code is kept in {workspace.kept_code}.")
    report = closing.close(folder, os.path.basename(folder), workspace.keep, text.say)
    return 0 if report.complete else CANNOT_START


def _reap(outlet: str, _tag: str) -> None:
    """End a job whose keeper has died. Its guard runs this."""
    import socket

    from tpython.jobs import changes, records, recovery
    from tpython.process import guard, tree

    job_id, fds = guard.take_back(socket.socket(fileno=int(outlet)))
    with suppress(FileNotFoundError, store.UnreadableError):
        job = records.read(job_id)
        guard.end_job(fds, job.log, job.request.grace, ranked=bool(job.request.ddp))
    tree.end_all(0)
    for fd in fds:
        os.close(fd)
    # The keeper may have held a job that it had not started yet. That one is still queued.
    changes.announce([job_id])
    if job_id:
        recovery.settle(records.read(job_id), "its keeper was killed")


def _dispatch() -> None:
    from tpython.backends.local import dispatcher

    dispatcher.serve()


def _reserved() -> None:
    from tpython.jobs import records, reservations

    reservations.hold(records.read(int(os.environ[environment.JOB_ID])))


def _serve() -> int:
    from tpython.cli import serve

    return serve.run()


def _notify() -> None:
    from tpython.jobs import notify

    notify.deliver()


def _starting(job_id: str) -> int:
    from tpython.backends.slurm import node

    return node.starting(int(job_id))


def _ended(job_id: str) -> None:
    from tpython.backends.slurm import node
    from tpython.process import signals

    signals.hold_back()  # SLURM may be sending TERM to all that is left of the job.
    node.ended(int(job_id))


def _share(ranks: str, *counts: str) -> None:
    from tpython.backends.slurm import node

    print(node.share(int(ranks), counts))


def _complete(*words: str) -> None:
    from tpython.cli import completion

    print("\n".join(completion.candidates(words)))


_STEPS: dict[str, Callable[..., int | None]] = {
    step.__name__[1:]: step
    for step in (
        _freeze,
        _snapshot,
        _finish,
        _reap,
        _dispatch,
        _reserved,
        _serve,
        _notify,
        _starting,
        _ended,
        _share,
        _complete,
    )
}
