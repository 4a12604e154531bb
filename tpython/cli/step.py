"""`tpython _step NAME ...`: what tpython's own scripts and processes call. Not for users."""

from __future__ import annotations

import json
import os
from importlib import import_module

from tpython.base import environment, paths, runtime, store, text, typed_json
from tpython.base.errors import CANNOT_START, usage

# Each step's module and function, which takes the step's words and may return an exit code.
STEPS = {
    "freeze": ("cli.step", "_freeze"),
    "finish": ("cli.step", "_finish"),
    "finish_unfrozen": ("cli.step", "_finish_unfrozen"),
    "complete": ("cli.step", "_complete"),
    "serve": ("servers.serve", "run"),
    "dispatch": ("backends.local.dispatcher", "serve"),
    "starting": ("backends.slurm.node", "starting"),
    "ended": ("backends.slurm.node", "ended"),
    "share": ("backends.slurm.node", "print_share"),
    "reap": ("jobs.recovery", "end_job_of_dead_keeper"),
    "reserved": ("jobs.reservations", "hold"),
    "metrics": ("sweeps.metric_files", "store_for"),
    "notify": ("jobs.notify", "deliver"),
}


def run(words: list[str]) -> int:
    if not words or words[0] not in STEPS:
        raise usage("_step is for tpython's own scripts.", "See `tpython --help`.")
    module, function = STEPS[words[0]]
    return getattr(import_module(f"tpython.{module}"), function)(*words[1:]) or 0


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
    runtime.keep_for(workspace.folder)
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


def _complete(*words: str) -> None:
    from tpython.cli import completion

    print("\n".join(completion.candidates(words)))
