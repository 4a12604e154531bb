"""What a saved or sbatch script asks of tpython before and after its job."""

from __future__ import annotations

import json
import os

from tpython.base import environment, paths, runtime, store, text, typed_json
from tpython.base.errors import CANNOT_START
from tpython.config import settings
from tpython.control.clean import OWNER_FILE
from tpython.jobs import saved_code
from tpython.process import tree
from tpython.workspace import closing, freeze, library
from tpython.workspace.running import Run


def freeze_code(where: str, source: str, at_the_end: str, shell: str) -> None:
    """Prints the workspace. `shell` is the pid of the script."""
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


def finish(folder: str) -> int:
    workspace = closing.read(folder)
    Run(workspace, workspace.notes).end(text.say)
    if workspace.kept_code:
        text.say(f"the job's code is kept in {workspace.kept_code}.")
    report = closing.close(folder, os.path.basename(folder), workspace.keep, text.say)
    return 0 if report.complete else CANNOT_START


def finish_unfrozen(notes: str) -> None:
    Run(None, notes).end(text.say)
