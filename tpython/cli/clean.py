"""`tpython clean`."""

from __future__ import annotations

import os

from tpython.base import paths, text, units
from tpython.cli import common
from tpython.config import settings
from tpython.config.flags import Flag
from tpython.control import clean
from tpython.jobs import changes, saved_code
from tpython.sweeps import points

FLAGS = common.table_of(
    Flag("older_than", "T", units.parse_time, "also remove older runs, with their logs")
)


def run(words: list[str]) -> int:
    options = common.only_flags("clean", words, FLAGS)
    chosen = settings.load(os.getcwd()).settings
    folders = {(chosen.workspace_dir or paths.workspaces()), paths.workspaces()}
    changes.revive()
    moved, left = clean.recover(folders)
    clean.remove_aborted(folders)
    done = [f"brought back {text.count(moved, 'file')}"]
    if "older_than" in options:
        removed = clean.prune(options["older_than"], points.keep_rows)
        done.append(f"removed {text.count(removed, 'run')}")
    done.append(f"pruned {text.count(saved_code.prune(chosen.saved_code_cap), 'snapshot')}")
    kept = [folder for folder in left if os.path.isdir(folder)]
    hint = (
        "" if "older_than" in options else " Old runs and their logs go only with --older_than T."
    )
    text.say(
        f"{', '.join(done)}.{hint}"
        + (f"\nWorkspaces that are kept: {text.some(kept, 3)}" if kept else "")
    )
    return 0
