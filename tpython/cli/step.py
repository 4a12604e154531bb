"""`tpython _step NAME ...`: what tpython's own scripts and processes call. Not for users."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from contextlib import suppress

from tpython.base import environment, paths, runtime, store, text, typed_json
from tpython.base.errors import CANNOT_START, usage


def run(words: list[str]) -> int:
    if not words or words[0] not in _STEPS:
        raise usage("_step is for tpython's own scripts.", "See `tpython --help`.")
    return _STEPS[words[0]](*words[1:]) or 0


def _freeze(where: str, source: str, at_the_end: str, shell: str) -> None:
    """Freeze the code for a printed script, and print the workspace."""
    from tpython.config import settings
    from tpython.control.clean import OWNER_FILE
    from tpython.jobs import saved_code
    from tpython.process import tree
    from tpython.workspace import freeze, library

    runtime.enter()
    chosen, env = settings.load(os.getcwd()).settings, environment.of_caller()
    use = freeze.Use(paths.token(), env, where == "project", at_the_end == "keep")
    loads = library.loads("", env, needed=use.in_place)
    workspace = freeze.freeze(typed_json.decode(freeze.Source, json.loads(source)), chosen, use)
    owner = f"{paths.hostname()} {shell} {tree.birth(int(shell))}\n"
    store.write_bytes(f"{workspace.folder}/{OWNER_FILE}", owner.encode())
    os.mkdir(workspace.notes)
    if loads:
        os.symlink(library.path(), f"{workspace.folder}/library")
    saved_code.prune(chosen.saved_code_cap)
    print(workspace.folder)


def _finish(folder: str) -> int:
    from tpython.workspace import closing
    from tpython.workspace.running import Run

    workspace = closing.read(folder)
    Run(workspace, workspace.notes).end(text.say)
    if workspace.kept_code:
        text.say(f"the job's code is kept in {workspace.kept_code}.")
    report = closing.close(folder, os.path.basename(folder), workspace.keep, text.say)
    return 0 if report.complete else CANNOT_START


def _finish_unfrozen(notes: str) -> None:
    from tpython.workspace.running import Run

    Run(None, notes).end(text.say)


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
        _finish,
        _finish_unfrozen,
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
