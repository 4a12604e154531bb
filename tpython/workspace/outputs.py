"""Move what a job wrote into the copy to where plain `python` would have put it."""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from tpython import paths, text
from tpython.errors import TpythonError
from tpython.workspace import layout, links
from tpython.workspace.choose import folders_of
from tpython.workspace.layout import Manifest, Workspace


class Report(NamedTuple):
    moved: int = 0
    notes: tuple[str, ...] = ()
    complete: bool = True


def written(manifest: Manifest) -> Iterator[str]:
    """The real path of everything in the copy that is new or changed. Follows no link."""
    workspace = manifest.workspace
    skip, prefix = len(workspace.copy_of("")), len(workspace.root) + 1
    ours = {f"{workspace.root}/{folder}".rstrip("/") for folder in folders_of(manifest.files)}
    pending = [""]
    while pending:
        folder = pending.pop()
        with os.scandir(workspace.copy_of(folder)) as listing:
            entries = list(listing)
        if not entries and folder not in ours:
            yield folder
        for entry in entries:
            path = entry.path[skip:]
            if entry.is_symlink():
                if not links.is_ours(workspace, path):
                    yield path
            elif entry.is_dir():
                if entry.name != "__pycache__":
                    pending.append(path)
            elif entry.is_file():
                known = manifest.files.get(path[prefix:])
                if known != layout.stamp(entry.path) or not paths.inside(path, workspace.root):
                    yield path


def bring_back(folder: str, label: str) -> Report:
    """Never raises: whatever cannot be moved stays in the copy, and the report says so."""
    notes, failures, moved = [], [], []
    try:
        manifest = layout.read_manifest(folder)
        for path in list(written(manifest)):
            try:
                notes += _move(manifest, path, label)
                moved.append(path)
            except OSError as error:
                failures.append(f"{path}: {error.strerror}")
        if moved and not failures:
            _mend(manifest, moved)
    except (OSError, TpythonError) as error:
        failures.append(str(error).partition("\n")[0].rstrip("."))
    if failures:
        notes.append(
            f"some outputs could not be brought back ({text.some(failures, 2)}).\n"
            f"They are kept in {folder}. Mend the cause, then run `tpython clean`."
        )
    return Report(len(moved), tuple(notes), not failures)


def _move(manifest: Manifest, path: str, label: str) -> list[str]:
    workspace = manifest.workspace
    copy = workspace.copy_of(path)
    if os.path.isdir(copy) and not os.path.islink(copy):
        os.makedirs(path, exist_ok=True)
        return []
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if os.path.islink(copy) and paths.inside(os.readlink(copy), workspace.copy_of("")):
        real = os.readlink(copy).removeprefix(workspace.copy_of(""))
        os.unlink(copy)
        os.symlink(real, copy)
    if not _changed_too(manifest, path) or _same(copy, path):
        _replace(copy, path)
        return []
    stem, ending = os.path.splitext(path)
    other = f"{stem}.tpython-{label}{ending}"
    while os.path.lexists(other):
        other = f"{stem}.tpython-{label}-{paths.token()[:4]}{ending}"
    _replace(copy, other)
    return [f"{path} changed both in the project and in the job's copy. The job's is {other}."]


def _changed_too(manifest: Manifest, path: str) -> bool:
    """Whether the project's file holds something that the job has not seen."""
    if not os.path.lexists(path):
        return False
    if os.path.isdir(path) and not os.path.islink(path):
        return True
    if known := manifest.files.get(os.path.relpath(path, manifest.workspace.root)):
        return layout.stamp(path) != known
    # The manifest is written again each time outputs come back.
    return (
        os.lstat(path).st_ctime_ns
        > os.stat(f"{manifest.workspace.folder}/manifest.json").st_mtime_ns
    )


def _same(one: str, other: str) -> bool:
    import filecmp

    return os.path.isfile(one) and os.path.isfile(other) and filecmp.cmp(one, other, shallow=False)


def _replace(source: str, target: str) -> None:
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        draft = f"{os.path.dirname(target)}/.tpython-{paths.token()}"
        try:
            shutil.copy2(source, draft, follow_symlinks=False)
            os.replace(draft, target)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft)
        os.unlink(source)


def _mend(manifest: Manifest, moved: list[str]) -> None:
    """Link what was moved, so that the next job in this copy finds it."""
    workspace = manifest.workspace
    ours = folders_of(manifest.files)
    for path in moved:
        name = os.path.relpath(path, workspace.root)
        manifest.files.pop(name, None)
        with suppress(OSError):
            os.symlink(path, workspace.copy_of(path))
    for folder in {_new_folder(workspace, path, ours) for path in moved} - {""}:
        shutil.rmtree(workspace.copy_of(folder))  # Only links and empty folders are left in it.
        os.symlink(folder, workspace.copy_of(folder))
    layout.write_manifest(manifest)


def _new_folder(workspace: Workspace, path: str, ours: set[str]) -> str:
    """The outermost folder at or above `path` that the job made, if any."""
    found = ""
    while (
        not paths.inside(workspace.root, path) and os.path.relpath(path, workspace.root) not in ours
    ):
        copy = workspace.copy_of(path)
        found = path if os.path.isdir(copy) and not os.path.islink(copy) else found
        path = os.path.dirname(path)
    return found


def close(folder: str, label: str, *, keep: bool = False) -> Report:
    """Bring the outputs back, then remove the workspace if nothing in it would be lost."""
    if not os.path.isdir(folder):
        return Report()
    report = bring_back(folder, label)
    if report.complete and not keep:
        # Under another name, a removal that is cut short is not taken for a damaged workspace.
        doomed = f"{folder}.done"
        with suppress(OSError):
            os.rename(folder, doomed)
            shutil.rmtree(doomed, ignore_errors=True)
    return report
