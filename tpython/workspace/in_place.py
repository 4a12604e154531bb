"""The workspace of jobs that run in their project, where the library serves the snapshot.

Its index tells the library which files are frozen. docs/formats.md has the layout.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tpython.base import files, paths, store, typed_json
from tpython.model import Workspace
from tpython.workspace import kinds, snapshot
from tpython.workspace.choose import Choice
from tpython.workspace.snapshot import Entry, Snapshot

INDEX = "frozen.index"
# preload/library.h has these too.
_VERSION = 3
_FOLDER, _TRUSTED, _CODE, _NAMED, _SEARCHED, _LEFT_OUT, _SOURCE = 1, 2, 4, 8, 16, 32, 64
_ROW = struct.Struct("qqqqQQ")
_LONGEST_PATH = 900  # The library's buffers also need room for a copy's longer path.
_SPARE_KEYS = 2048  # Room in the journal for new modules and temporary files.
_MOST_ABOVE_THE_ROOT = 1000


class Frozen(NamedTuple):
    """A frozen file. What other jobs write to it from the time `since` on may reach this job."""

    entry: Entry
    copy: str
    since: int


class Listing(NamedTuple):
    """All that the library must know. Paths are absolute, and times are in nanoseconds."""

    root: str
    taken: int  # When the project last had exactly these files. 0 for saved code.
    files: Mapping[str, Frozen]
    searched: Collection[str]  # The folders whose modules are all known.
    left_out: Collection[str]  # The modules and folders in those that are not frozen.
    named: Collection[str]  # The scripts and inputs that the jobs' arguments name.
    awaited: Sequence[int]
    submitter: str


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
        frozen[path] = Frozen(taken.files[name], copy, since)
    searched, left_out = set(), set()
    links = [name for name in taken.files if name[0] == "/" and not _was_searched(name, choices)]
    for top, choice in choices.items():
        searched |= {os.path.join(top, name) if name else top for name in choice.searched}
        left_out |= {os.path.join(top, name) for name in choice.left_out}
        links += [os.path.join(top, name) for name in choice.maybe_links]
    for path in filter(frozen.__contains__, links):
        frozen.setdefault(os.path.realpath(path), frozen[path])
    named = {*named, *map(os.path.realpath, frozen.keys() & named & set(links))}
    listing = Listing(workspace.root, moment, frozen, searched, left_out, named, awaited, submitter)
    write_index(workspace.folder, listing)
    store.write(f"{workspace.folder}/workspace.json", typed_json.encode(workspace))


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


def write_index(folder: str, listing: Listing) -> None:
    """Put the index into a workspace's folder, and reserve the room for its journal."""
    frozen = {path: file for path, file in listing.files.items() if _fits(file.copy, path)}
    mirrors = _mirror_libraries(folder, listing.root, frozen)
    rows = dict.fromkeys(listing.left_out, (_ROW.pack(0, 0, 0, 0, 0, _LEFT_OUT), ""))
    for path in _folders_above(frozen):
        flags = _FOLDER | _SEARCHED if path in listing.searched else _FOLDER
        rows[path] = _ROW.pack(0, 0, 0, 0, 0, flags), f"{folder}/gone{path}"
    for path, (entry, copy, since) in frozen.items():
        flags = _flags(path, entry, listing.named)
        rows[path] = _ROW.pack(*entry[:3], since, entry.inode, flags), copy
    order = sorted(rows, key=os.fsencode)
    fields = [listing.root, " ".join(map(str, listing.awaited)), listing.submitter]
    for path in order:
        fields += path, rows[path][1], mirrors.get(path, "")
    header = struct.pack("qqq", _VERSION, len(order), listing.taken)
    strings = os.fsencode("\0".join(fields) + "\0")
    files.write(f"{folder}/journal", bytes(8 * (len(order) + _SPARE_KEYS)))
    content = b"".join([header, *(rows[path][0] for path in order), strings])
    store.write_bytes(f"{folder}/{INDEX}", content)


def _fits(*both: str) -> bool:
    return len(os.fsencode(max(both, key=len))) <= _LONGEST_PATH


def _flags(path: str, entry: Entry, named: Collection[str]) -> int:
    ending = kinds.suffix(path)
    flags = _TRUSTED if entry.trusted else 0
    if ending in kinds.CODE:
        flags |= _CODE
    if ending in kinds.COMPILED:
        flags |= _CODE | _SOURCE
    if path in named:
        flags |= _NAMED
    return flags


def _folders_above(files_below: Collection[str]) -> set[str]:
    found = set()
    for folder in {path.rpartition("/")[0] or "/" for path in files_below}:
        while folder not in found:
            found.add(folder)
            folder = os.path.dirname(folder)
    return found


def _mirror_libraries(folder: str, root: str, frozen: Mapping[str, Frozen]) -> dict[str, str]:
    """Put each frozen library among links to its usual neighbours, for `$ORIGIN/../lib`."""
    libraries = [path for path in frozen if ".so" in path and kinds.suffix(path) == "so"]
    top = f"{folder}/libraries"
    for path in libraries:
        os.makedirs(top + os.path.dirname(path), exist_ok=True)
        files.attempt(os.symlink, frozen[path].copy, top + path)
    for above in _folders_above(libraries):
        names = os.listdir(above) if os.access(above, os.R_OK) else []
        for name in names if paths.inside(above, root) else names[:_MOST_ABOVE_THE_ROOT]:
            neighbour = os.path.join(above, name)
            files.attempt(os.symlink, neighbour, top + neighbour)
    return {path: top + path for path in libraries}
