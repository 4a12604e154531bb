"""Remove a workspace of either kind once its jobs are over."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress

from tpython.base import files, paths
from tpython.model import Workspace
from tpython.workspace import in_place
from tpython.workspace.copy_mode.manifest import Report, read_manifest

REMOVED = ".tpython-removed"


def read(folder: str) -> Workspace:
    """Raises FileNotFoundError or UnreadableError."""
    if workspace := in_place.read(folder):
        return workspace
    return read_manifest(folder).workspace


def close(folder: str, label: str, keep: bool, say: Callable[[str], None]) -> Report:
    """Bring a copy's outputs back, then remove the workspace if nothing in it would be lost."""
    report = Report()
    if os.path.lexists(f"{folder}/fs"):
        from tpython.workspace.copy_mode import outputs

        report = outputs.bring_back(folder, label)
    for note in report.notes:
        say(note)
    if report.complete and not keep:
        remove(folder)
    return report


def discard(workspace: Workspace) -> None:
    """Remove a workspace in which no job has run."""
    for folder in filter(None, (workspace.folder, workspace.kept_code)):
        remove(folder)


def remove(folder: str) -> None:
    files.attempt(os.unlink, f"/dev/shm/tpython-journal-{os.path.basename(folder)}")  # Its spare.
    # Under another name, a removal that is cut short is not taken for a damaged workspace.
    doomed = folder + REMOVED
    with suppress(OSError):
        os.rename(folder, doomed)
        paths.remove_tree(doomed)
