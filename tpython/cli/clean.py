"""`tpython clean`."""

from __future__ import annotations

import os

from tpython import settings, text, units
from tpython.cli import common
from tpython.flags import Flag
from tpython.jobs import code, queue, tidy
from tpython.workspace import layout

FLAGS = common.table_of(
    Flag("older_than", "T", units.parse_time, "also remove older runs, with their logs"),
)


def run(words: list[str]) -> int:
    options = common.only_flags("clean", words, FLAGS)
    chosen = settings.load(os.getcwd()).settings
    folders = {layout.folder_for_copies(chosen), layout.own_folder()}
    queue.revive()
    moved, left = tidy.recover(folders)
    tidy.remove_aborted(folders)
    done = [f"brought back {text.count(moved, 'file')}"]
    if "older_than" in options:
        done.append(f"removed {text.count(tidy.prune(options['older_than']), 'run')}")
    done.append(f"pruned {text.count(code.prune(chosen.saved_code_cap), 'snapshot')}")
    kept = [folder for folder in left if os.path.isdir(folder)]
    hint = (
        "" if "older_than" in options else " Old runs and their logs go only with --older_than T."
    )
    text.say(
        f"{', '.join(done)}.{hint}"
        + (f"\nWorkspaces that are kept: {text.some(kept, 3)}" if kept else "")
    )
    return 0
