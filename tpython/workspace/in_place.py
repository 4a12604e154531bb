"""Make the workspace of jobs that run in their project, where the library serves the snapshot."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence

from tpython.base import paths, store, typed_json
from tpython.model import Workspace
from tpython.workspace import index, snapshot
from tpython.workspace.choose import Choice
from tpython.workspace.snapshot import Snapshot


def make(
    workspace: Workspace,
    taken: Snapshot,
    choices: Mapping[str, Choice],
    *,
    moment: int,
    was_sent: bool,
    named: Collection[str],
    awaited: Sequence[int],
    submitter: str,
) -> None:
    """`choices` goes by the folder that was searched. At `moment` the project had this code."""
    prefix, frozen = f"{taken.root.rstrip('/')}/", {}
    for name, copy in taken.copies().items():
        # A file that was edited and sent again replaces what jobs have written here before.
        since = os.stat(copy).st_ctime_ns if was_sent and not name.endswith(".py") else moment
        path = name if name[0] == "/" else prefix + name
        frozen[path] = index.Frozen(taken.files[name], copy, since)
    searched, left_out = set(), set()
    links = [name for name in taken.files if name[0] == "/" and not _was_searched(name, choices)]
    for top, choice in choices.items():
        searched |= {os.path.join(top, name) if name else top for name in choice.searched}
        left_out |= {os.path.join(top, name) for name in choice.left_out}
        links += [os.path.join(top, name) for name in choice.maybe_links]
    for path in filter(frozen.__contains__, links):
        frozen.setdefault(os.path.realpath(path), frozen[path])
    named = {*named, *map(os.path.realpath, frozen.keys() & named & set(links))}
    listing = index.Listing(
        workspace.root, moment, frozen, searched, left_out, named, awaited, submitter
    )
    index.write(workspace.folder, listing)
    path = f"{workspace.folder}/workspace.json"
    store.write(path, typed_json.encode(workspace))


def _was_searched(path: str, choices: Mapping[str, Choice]) -> bool:
    return any(paths.inside(path, top) for top in choices)


def read(folder: str) -> Workspace | None:
    """The workspace in this folder, if it is one of this kind. Raises UnreadableError."""
    try:
        return store.load(Workspace, f"{folder}/workspace.json")
    except (FileNotFoundError, NotADirectoryError):
        return None


def every() -> list[Workspace]:
    """All workspaces of this kind. Raises UnreadableError."""
    found = (read(f"{paths.workspaces()}/{name}") for name in paths.names_in(paths.workspaces()))
    return [workspace for workspace in found if workspace]


def export_code(workspace: Workspace) -> None:
    """Fill the workspace's folder for the whole code, which a job itself has no use for."""
    if not os.path.exists(workspace.code) and not workspace.kept_code:
        os.mkdir(draft := f"{workspace.code}.{paths.token()}")
        snapshot.read(workspace.snapshot).export(draft)
        os.rename(draft, workspace.code)
