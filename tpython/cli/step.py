"""`tpython _step NAME ...`: what tpython's own scripts and processes call. Not for users.

Saved scripts hold these calls, so a step's name and arguments never change.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable

from tpython import paths, store, text
from tpython.errors import CANNOT_START, usage


def run(words: list[str]) -> int:
    if not words or words[0] not in _STEPS:
        raise usage("_step is for tpython's own scripts.", "See `tpython --help`.")
    return _STEPS[words[0]](*words[1:]) or 0


def _freeze(source: str, at_the_end: str, shell: str) -> None:
    from tpython import settings
    from tpython.jobs.tidy import OWNER_FILE
    from tpython.process import tree
    from tpython.workspace import freeze

    chosen = settings.load(os.getcwd()).settings
    wanted = store.unpack(freeze.Source, json.loads(source))
    workspace = freeze.freeze(wanted, chosen, paths.token(), keep=at_the_end == "keep", quiet=False)
    owner = f"{paths.hostname()} {shell} {tree.birth(int(shell))}\n"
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


def _reap(pocket: str, _tag: str) -> None:
    """The guard, after its keeper has died."""
    import socket

    from tpython.jobs import ending, queue
    from tpython.process import guard, tree

    tree.end_family(0)
    job_id = guard.take_back(socket.socket(fileno=int(pocket)))
    # The keeper may have held a job that it had not started yet. That one is still queued.
    queue.announce([job_id])
    if job_id:
        ending.settle(job_id, "its keeper was killed")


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
