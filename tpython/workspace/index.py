"""Write the index from which the library serves frozen files. docs/formats.md has its layout."""

from __future__ import annotations

import os
import struct
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tpython.base import files, paths, store
from tpython.workspace import kinds
from tpython.workspace.snapshot import Entry

NAME = "frozen.index"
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


def write(folder: str, listing: Listing) -> None:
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
    store.write_bytes(f"{folder}/{NAME}", content)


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
