"""Keep the saved code under its size cap, by removing what was used least recently.

Each project is first given an equal share of the cap, so that none can push out the others.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from tpython.base import paths, store, text
from tpython.workspace import in_place, kinds, shared_files, snapshot
from tpython.workspace.snapshot import Entry

_LONGEST_FREEZE = 3600  # Seconds from a submission to its workspace.
_ROOM = 0.9  # Pruning reads every manifest, so it makes room for many launches.


def prune(cap_mib: int, needed: Callable[[], Collection[str]]) -> int:
    """Returns how many snapshots went. `needed` gives the paths of those that stay."""
    if shared_files.is_due_for_pruning():
        _prune_markers()
    if sum(_sizes().values()) <= cap_mib << 20:
        return 0
    with snapshot.locked(alone=True) as alone:
        if not alone:  # A launch is taking or reusing one. The next launch prunes.
            return 0
        sizes, kept = _sizes(), _Kept()
        try:
            in_use = [f"{snapshot.folder()}/{space.snapshot}" for space in in_place.every()]
            newest_first = sorted(sizes, key=os.path.getmtime, reverse=True)
            roots = {path: root for path in newest_first if (root := _root_of(path))}
            kept.choose(roots, {*needed(), *in_use}, _ROOM * (cap_mib << 20))
        except store.UnreadableError:  # What it needs cannot be told.
            return 0
        doomed = sizes.keys() - kept.whole
        trimmed_before = _trimmed().keys()
        had_code = {roots[path] for path in roots if os.path.basename(path) not in trimmed_before}
        if bare := had_code - {roots.get(path) for path in kept.whole}:
            text.say(
                f"removed the saved code of {text.some(sorted(bare), 3)}, which does not fit "
                "saved_code_cap. A rerun there needs --fresh_code."
            )
        left = {os.path.basename(path): kept.trim(path) for path in doomed}
        trimmed = {name: size for name, size in left.items() if size}
        store.write(_trimmed_path(), {"sizes": trimmed})
        for name in os.listdir(snapshot.folder()):
            if name.endswith(".scratch"):
                paths.remove_tree(f"{snapshot.folder()}/{name}")
        return sum(left[os.path.basename(path)] < sizes[path] for path in doomed)


def _prune_markers() -> None:
    with snapshot.locked(alone=True) as alone, suppress(OSError, store.UnreadableError):
        if alone:
            workspaces = in_place.every()
            frozen = {
                os.path.realpath(os.path.join(taken.root, name))
                for taken in map(snapshot.read, {space.snapshot for space in workspaces})
                for name in taken.files
                if kinds.suffix(name) not in kinds.CODE
            }
            made = [os.path.getmtime(f"{space.folder}/workspace.json") for space in workspaces]
            shared_files.prune(frozen, min(made, default=time.time()) - _LONGEST_FREEZE)


def _trimmed_path() -> str:
    """Has the sizes of the folders that stay only for files which later snapshots share."""
    return f"{snapshot.folder()}/trimmed.json"


def _trimmed() -> store.Json:
    with suppress(FileNotFoundError, store.UnreadableError):
        return dict(store.read(_trimmed_path()).get("sizes", {}))
    return {}


def _root_of(path: str) -> str:
    with suppress(FileNotFoundError):
        return snapshot.read_own(os.path.basename(path))[0]
    return ""


def _sizes() -> dict[str, int]:
    top, trimmed = snapshot.folder(), _trimmed()
    named = ((name, snapshot.size_of(name)) for name in paths.names_in(top))
    return {f"{top}/{name}": trimmed.get(name, size) for name, size in named if size}


class _Kept:
    """The snapshots that stay whole, and every file that they need."""

    def __init__(self) -> None:
        self.whole: set[str] = set()
        self.files: dict[str, dict[str, int]] = {}  # Sizes, by the snapshot whose folder has them.
        self.size = 0
        # For each base manifest, the entries that no kept snapshot uses so far.
        self.unused: dict[str, dict[str, Entry | None]] = {}

    def choose(self, roots: Mapping[str, str], needed: Collection[str], most: float) -> None:
        """`roots` has each snapshot's project, the most recently used first."""
        projects = set(roots.values())
        for project in projects:
            own = [path for path in roots if roots[path] == project]
            its_most = self.size + most / len(projects)
            for path in sorted(own, key=lambda path: path not in needed):
                if not self.add(path, float("inf") if path in needed else its_most):
                    break
        for path, project in roots.items():  # What some have left of their share goes to others.
            if project in projects and not self.add(path, most):
                projects.remove(project)

    def add(self, path: str, most: float) -> bool:
        """False if the total would pass `most`."""
        name = os.path.basename(path)
        try:
            if path in self.whole:
                return True
            base, own = snapshot.read_own(name)[1:]
            if base and base not in self.unused:
                self.unused[base] = snapshot.read_own(base)[2]
            cost = os.path.getsize(f"{path}/manifest.json")
        except FileNotFoundError:
            return True
        unused = self.unused.get(base, {})
        entries = {
            n: e for n, e in (unused | own).items() if e and n not in self.files.get(e.holder, ())
        }
        cost += snapshot.disk_size({name: entry.size for name, entry in entries.items()})
        if self.size + cost > most:
            return False
        self.size += cost
        self.whole.add(path)
        for file, entry in entries.items():
            self.files.setdefault(entry.holder, {})[file] = entry.size
        if base:
            self.files.setdefault(base, {})
            self.unused[base] = {file: entry for file, entry in unused.items() if file in own}
        return True

    def trim(self, path: str) -> int:
        """Remove what is not needed of a snapshot. Returns the size that stays."""
        name = os.path.basename(path)
        if name not in self.files:
            with suppress(OSError):
                os.unlink(f"{path}/manifest.json")
            paths.remove_tree(path)
            return 0
        with suppress(FileNotFoundError, store.UnreadableError):
            for file, entry in snapshot.read_own(name)[2].items():
                if entry and entry.holder == name and file not in self.files[name]:
                    with suppress(FileNotFoundError):
                        os.unlink(snapshot.place(path, file))
        return snapshot.disk_size(self.files[name])
