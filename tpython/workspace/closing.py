"""Remove a workspace of either kind once its jobs are over."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import NamedTuple

from tpython.workspace import hook_folder
from tpython.workspace.layout import Workspace


class Report(NamedTuple):
    """The outputs that came back from a copy, and whether that was all of them."""

    moved: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    complete: bool = True


def read(folder: str) -> Workspace:
    """Raises FileNotFoundError or UnreadableError."""
    if workspace := hook_folder.read(folder):
        return workspace
    from tpython.workspace.copy_mode.manifest import read_manifest

    return read_manifest(folder).workspace


def close(folder: str, label: str, *, keep_copy: bool = False, in_use: bool = False) -> Report:
    """Bring a copy's outputs back, then remove the workspace if nothing in it would be lost."""
    if not os.path.isdir(folder):
        return Report()
    if os.path.lexists(f"{folder}/fs"):
        from tpython.workspace.copy_mode import outputs

        report = outputs.bring_back(folder, label)
        stays = in_use or keep_copy or not report.complete
    else:
        report, stays = Report(), in_use
    if not stays:
        remove(folder)
    return report


def remove(folder: str) -> None:
    import shutil

    # Under another name, a removal that is cut short is not taken for a damaged workspace.
    doomed = f"{folder}.done"
    with suppress(OSError):
        os.rename(folder, doomed)
        shutil.rmtree(doomed, ignore_errors=True)
