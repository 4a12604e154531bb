"""Compare frozen code with its repository: what was edited, and what git ignores."""

from __future__ import annotations

import os
from collections.abc import Collection
from contextlib import suppress
from functools import partial

from tpython.model import Workspace
from tpython.workspace import git, kinds
from tpython.workspace import snapshot as snapshots
from tpython.workspace.snapshot import Snapshot

_SUBMODULE, _LINK = "160000", "120000"


def edits(workspace: Workspace, snapshot: Snapshot) -> bytes:
    """The frozen code's diff against its commit, less submodules. Empty if git fails."""
    with suppress(OSError, ValueError), snapshots.scratch_folder() as scratch:
        snapshot.export(tree := f"{scratch}/tree", linked=True)
        folders = git.run(workspace.root, "rev-parse", "--git-dir", "--git-common-dir")
        own, common, _ = os.fsdecode(folders).split("\n")
        # An index and an object store of its own keep the repository as it is.
        os.symlink(os.path.join(workspace.root, common, "objects"), f"{scratch}/theirs")
        variables = {
            "GIT_DIR": os.path.join(workspace.root, own),
            "GIT_WORK_TREE": tree,
            "GIT_INDEX_FILE": f"{scratch}/index",
            "GIT_OBJECT_DIRECTORY": scratch,
            "GIT_ALTERNATE_OBJECT_DIRECTORIES": f"{scratch}/theirs",  # A colon would split it.
        }
        options = ("-c", "core.splitIndex=false", "-c", "core.sparseCheckout=false")
        in_copy = partial(git.run, tree, *options, variables=variables)
        in_copy("read-tree", workspace.commit)
        names = _to_compare(workspace, snapshot)
        in_copy("update-index", "--add", "--remove", "--replace", "-z", "--stdin", names=names)
        return in_copy("diff-index", "--cached", "--binary", workspace.commit)
    return b""


def _to_compare(workspace: Workspace, snapshot: Snapshot) -> list[str]:
    listed = git.entries(git.run(workspace.root, "ls-tree", "-r", "-z", workspace.commit))
    modes = {line.partition("\t")[2]: line.split()[0] for line in listed}
    elsewhere = tuple(f"{name}/" for name, mode in modes.items() if mode in (_SUBMODULE, _LINK))
    files = [
        name
        for name in snapshot.under_root()
        if not f"{name}/".startswith(elsewhere) and (name in modes or kinds.suffix(name) != "so")
    ]
    hidden = _untracked_and_ignored(workspace.root, files)
    tagged = git.entries(git.run(workspace.root, "ls-files", "-t", "-z"))
    sparse = {line[2:] for line in tagged if line.startswith("S")}
    absent = (name for name in modes if name not in snapshot.files)
    gone = (name for name in absent if not os.path.lexists(workspace.path_of(name)))
    return [*(n for n in gone if n not in sparse), *(n for n in files if n not in hidden)]


def ignored(root: str, files: Collection[str]) -> set[str]:
    """The files that must not be passed on. If git cannot read the repository, that is all."""
    if not os.path.lexists(f"{root}/.git"):
        return set()
    with suppress(OSError):
        return _untracked_and_ignored(root, files)
    return set(files)


def _untracked_and_ignored(root: str, files: Collection[str]) -> set[str]:
    tracked = set(git.entries(git.run(root, "ls-files", "-z")))
    asked = {name: _up_to_link(root, name) for name in files if name not in tracked}
    found = git.check_ignore(root, set(asked.values()))
    return {name for name, start in asked.items() if start in found}


def _up_to_link(root: str, name: str) -> str:
    """git refuses a path that goes on beyond a link."""
    parts = name.split("/")
    folders = ("/".join(parts[:depth]) for depth in range(1, len(parts)))
    return next((folder for folder in folders if os.path.islink(f"{root}/{folder}")), name)
