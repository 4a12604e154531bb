"""`tpython _step NAME ...`: what tpython's own scripts and processes call. Not for users.

Saved scripts hold these calls, so a step's name and arguments never change.
"""

from __future__ import annotations

import json
import os
import signal
from collections.abc import Callable

from tpython import paths, store, text
from tpython.errors import CANNOT_START, usage


def run(words: list[str]) -> int:
    if not words or words[0] not in _STEPS:
        raise usage("_step is for tpython's own scripts.", "See `tpython --help`.")
    return _STEPS[words[0]](*words[1:]) or 0


def _freeze(source: str, at_the_end: str) -> None:
    from tpython import settings
    from tpython.jobs.tidy import OWNER_FILE
    from tpython.process import tree
    from tpython.workspace import freeze

    chosen = settings.load(os.getcwd()).settings
    wanted = store.unpack(freeze.Source, json.loads(source))
    workspace = freeze.freeze(wanted, chosen, paths.token(), keep=at_the_end == "keep", quiet=False)
    owner = f"{paths.hostname()} {os.getppid()} {tree.birth(os.getppid())}\n"
    store.write_bytes(f"{workspace.folder}/{OWNER_FILE}", owner.encode())
    print(workspace.folder)


def _finish(folder: str) -> int:
    from tpython.workspace import layout, outputs

    report = outputs.close(
        folder, os.path.basename(folder), keep=layout.read_manifest(folder).workspace.keep
    )
    for note in report.notes:
        text.say(note)
    return 0 if report.complete else CANNOT_START


def _reap(job_id: str, _tag: str) -> None:
    """The guard, after its keeper has died. It still holds the job's lock and claim."""
    from tpython.jobs import ending, queue, records
    from tpython.process import tree

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    tree.end_family(0)
    job = records.read(int(job_id))
    if records.is_active(job) and not ending.abandon(job, "its keeper was killed").finished:
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        queue.announce([job.id])


def _dispatch() -> None:
    from tpython.jobs import dispatcher

    dispatcher.serve()


def _notify() -> None:
    from tpython.jobs import notify

    notify.deliver()


def _starting(job_id: str) -> int:
    from tpython.slurm import node

    return node.starting(int(job_id))


def _ended(job_id: str) -> None:
    from tpython.process import signals
    from tpython.slurm import node

    signals.hold_back()  # SLURM may be sending TERM to all that is left of the job.
    node.ended(int(job_id))


def _share(ranks: str, *counts: str) -> None:
    from tpython.slurm import node

    print(node.share(int(ranks), counts))


def _complete(*words: str) -> None:
    from tpython.cli import completion

    print("\n".join(completion.candidates(words)))


_STEPS: dict[str, Callable[..., int | None]] = {
    step.__name__[1:]: step
    for step in (_freeze, _finish, _reap, _dispatch, _notify, _starting, _ended, _share, _complete)
}
