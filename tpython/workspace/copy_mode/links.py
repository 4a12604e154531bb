"""Links from the copy to everything in and beside the project that was not copied."""

from __future__ import annotations

import os
from collections.abc import Collection
from contextlib import suppress
from itertools import islice

from tpython.base import paths
from tpython.model import Workspace
from tpython.workspace.choose import folders_of
from tpython.workspace.copy_mode.hook import LINK_FATES

_LEVELS_ABOVE = 2
_MOST_BESIDE = 1000
# Starts the target of each of our links. It changes nothing, and tells them from a job's own.
_MARK = "/."


def add(workspace: Workspace, files: Collection[str], *, with_code: bool = True) -> None:
    """Link what the copy lacks. Without `with_code`, modules that are new since are left out."""
    for folder in folders_of(files):
        for name in _missing(workspace, workspace.path_of(folder), None):
            under_root = os.path.join(folder, name)
            if under_root not in files and (with_code or not name.endswith(".py")):
                link(workspace, workspace.path_of(under_root))
    above = workspace.root
    for _ in range(_LEVELS_ABOVE):
        above = os.path.dirname(above)
        for name in _missing(workspace, above, _MOST_BESIDE):
            link(workspace, os.path.join(above, name))


def _missing(workspace: Workspace, folder: str, most: int | None) -> set[str]:
    try:
        with os.scandir(folder) as entries:
            names = {entry.name for entry in islice(entries, most)}
        return names.difference(os.listdir(workspace.copy_of(folder)), ["__pycache__"])
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return set()


def link(workspace: Workspace, path: str) -> None:
    with suppress(FileExistsError):
        os.symlink(_MARK + (_frozen_target(workspace, path) or path), workspace.copy_of(path))


def _frozen_target(workspace: Workspace, path: str) -> str:
    """A link of the project's to a folder of its own code leads to that folder's copy."""
    if not os.path.islink(path):
        return ""
    real = os.path.realpath(path)
    copy = workspace.copy_of(real)
    frozen = paths.inside(real, workspace.root) and os.path.isdir(copy) and not os.path.islink(copy)
    return copy if frozen else ""


def stands_for(workspace: Workspace, path: str) -> str:
    """The real path that the copy of `path` was made for, if that is a link of ours.

    It differs from `path` if the job has renamed the link.
    """
    target = _target_of(workspace.copy_of(path))
    return path if paths.inside(target, workspace.folder) else target


def _target_of(link: str) -> str:
    """Empty unless it is a link of ours."""
    try:
        target = os.readlink(link)
    except OSError:
        return ""
    return target.removeprefix(_MARK) if target.startswith(f"{_MARK}/") else ""


def fates(workspace: Workspace) -> tuple[set[str], dict[str, str]]:
    """What the hook saw of our links.

    Returns the files whose link the job has destroyed, and for each link that it has moved out of
    the copy, the file behind it.
    """
    words = []
    with suppress(FileNotFoundError), open(f"{workspace.folder}/{LINK_FATES}", "rb") as file:
        words = os.fsdecode(file.read()).split("\0")
    places = (word[1:] for word in words if word[:1] == ">")
    targets = {p: _target_of(p) for p in places if not paths.inside(p, workspace.folder)}
    moved = {
        place: old
        for place, old in targets.items()
        if old not in ("", place)
        and not paths.inside(old, workspace.folder)
        and os.path.lexists(old)
        and stands_for(workspace, old) != old
    }
    return {word[1:] for word in words if word[:1] == "-"}, moved


def forget_fates(workspace: Workspace) -> None:
    with suppress(FileNotFoundError):
        os.unlink(f"{workspace.folder}/{LINK_FATES}")
