"""Move what a job wrote into the copy to where plain `python` would have put it."""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress

from tpython.base import paths, text
from tpython.base.errors import TpythonError
from tpython.model import Workspace
from tpython.workspace.choose import folders_of
from tpython.workspace.copy_mode import links
from tpython.workspace.copy_mode.manifest import (
    Manifest,
    Report,
    read_manifest,
    stamp,
    write_manifest,
)


def written(manifest: Manifest) -> Iterator[str]:
    """The real path of everything in the copy that is new or changed. Follows no link."""
    workspace = manifest.workspace
    skip, prefix = len(workspace.copy_of("")), len(workspace.root.rstrip("/")) + 1
    ours = {workspace.path_of(folder).rstrip("/") for folder in folders_of(manifest.files)}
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
                if links.stands_for(workspace, path) != path:
                    yield path
            elif entry.is_dir():
                if entry.name != "__pycache__":
                    pending.append(path)
            elif entry.is_file():
                known = manifest.files.get(path[prefix:])
                if known != stamp(entry.path) or not paths.inside(path, workspace.root):
                    yield path


def bring_back(folder: str, label: str) -> Report:
    """Never raises: whatever cannot be moved stays in the copy, and the report says so."""
    notes: list[str] = []
    failures: list[str] = []
    moved: list[str] = []
    try:
        manifest = read_manifest(folder)
        found = list(written(manifest))
        destroyed, elsewhere = links.fates(manifest.workspace)
        for place, old in elsewhere.items():  # The job moved a link out of the copy.
            if os.path.islink(place):
                _replace(old, place)
                moved.append(place)
        renames = _renames(manifest.workspace, found)
        for path in [*renames, *(path for path in found if path not in renames)]:
            if failures and renames:
                break  # What follows might overwrite a file that was to be renamed first.
            try:
                notes += _move(manifest, path, label, renames, path in destroyed)
                moved.append(path)
            except OSError as error:
                failures.append(f"{path}: {error.strerror}")
        if not failures:
            links.forget_fates(manifest.workspace)
            if moved:
                _mend(manifest, moved)
    except (OSError, TpythonError) as error:
        failures.append(str(error).partition("\n")[0].rstrip("."))
    if failures:
        notes.append(
            f"some outputs could not be brought back ({text.some(failures, 2)}).\n"
            f"They are kept in {folder}. Mend the cause, then run `tpython clean`."
        )
    return Report(tuple(moved), tuple(notes), not failures)


def _renames(workspace: Workspace, found: list[str]) -> dict[str, str]:
    """The old path of each link of ours that the job renamed, as in rotating its checkpoints.

    They come in an order in which each new path has been vacated first.
    """
    olds = {path: links.stands_for(workspace, path) for path in found}
    pending = {
        new: old
        for new, old in olds.items()
        if old and os.path.lexists(old) and links.stands_for(workspace, old) != old
    }
    ordered = {}
    while pending:
        sources = set(pending.values())
        new = next((path for path in pending if path not in sources), next(iter(pending)))
        ordered[new] = pending.pop(new)
    return ordered


def _move(
    manifest: Manifest, path: str, label: str, renames: dict[str, str], replaced: bool
) -> list[str]:
    """`replaced` says that the job is known to have destroyed its link to the project's file."""
    workspace = manifest.workspace
    copy = workspace.copy_of(path)
    if os.path.isdir(copy) and not os.path.islink(copy):
        os.makedirs(path, exist_ok=True)
        return []
    os.makedirs(os.path.dirname(path), exist_ok=True)
    source = renames.get(path, copy)
    if os.path.islink(copy) and source == copy:
        _point_at_project(workspace, copy)
    # A link never takes the place of a file: it may even lead to that very file.
    buries = os.path.islink(source) and os.path.exists(path) and not os.path.islink(path)
    awaited = path in renames.values() and os.path.lexists(path)
    target, notes = path, []
    if buries or awaited or (_changed_too(manifest, path) and not _same(source, path)):
        target = _beside(path, label)
        notes = [
            f"{path} changed both in the project and in the job's copy. The job's is {target}."
        ]
    elif not replaced and _is_only_linked(manifest, path) and not _same(source, path):
        os.rename(path, earlier := _beside(path, label))
        notes = [f"the job wrote a new {path}. The earlier one is kept as {earlier}."]
    _replace(source, target)
    if source != copy:
        os.unlink(copy)
    return notes


def _is_only_linked(manifest: Manifest, path: str) -> bool:
    """Whether the copy had just a link to this file. Moving that away has saved no content."""
    copied = os.path.relpath(path, manifest.workspace.root) in manifest.files
    return not copied and os.path.isfile(path) and not os.path.islink(path)


def _point_at_project(workspace: Workspace, link: str) -> None:
    if paths.inside(target := os.readlink(link), workspace.copy_of("")):
        os.unlink(link)
        os.symlink(target.removeprefix(workspace.copy_of("")) or "/", link)


def _beside(path: str, label: str) -> str:
    stem, ending = os.path.splitext(path)
    other = f"{stem}.tpython-{label}{ending}"
    return _beside(path, f"{label}-{paths.token()[:4]}") if os.path.lexists(other) else other


def _changed_too(manifest: Manifest, path: str) -> bool:
    """Whether the project's file holds something that the job has not seen."""
    if not os.path.lexists(path):
        return False
    if os.path.isdir(path) and not os.path.islink(path):
        return True
    if known := manifest.files.get(os.path.relpath(path, manifest.workspace.root)):
        return stamp(path) != known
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
            links.link(workspace, path)
    for folder in {_new_folder(workspace, path, ours) for path in moved} - {""}:
        shutil.rmtree(workspace.copy_of(folder))  # Only links and empty folders are left in it.
        links.link(workspace, folder)
    write_manifest(manifest)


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
