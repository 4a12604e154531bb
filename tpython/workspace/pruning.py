"""Keep the saved code under its size cap, by removing what was used least recently."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress

from tpython import paths, store
from tpython.workspace import archive, hook_folder, snapshot

_ROOM = 0.9  # Pruning reads every manifest, so it makes room for many launches.


def prune(cap_mib: int, needed: Callable[[], Collection[str]]) -> int:
    """Returns how many snapshots and archives went. `needed` gives the paths of those that stay."""
    if sum(_sizes().values()) <= cap_mib << 20:
        return 0
    with snapshot.locked(alone=True) as alone:
        if not alone:  # A launch is taking or reusing one. The next launch prunes.
            return 0
        sizes = _sizes()
        in_use = (f"{snapshot.folder()}/{name}" for name in hook_folder.snapshots_in_use())
        try:
            kept = {part for path in (*needed(), *in_use) for part in _parts(path)}
        except store.UnreadableError:
            return 0
        room = _ROOM * (cap_mib << 20) - sum(sizes.get(path, 0) for path in kept)
        for path in sorted(sizes, key=os.path.getmtime, reverse=True):
            with suppress(store.UnreadableError):
                more = _parts(path) - kept
                if (room := room - sum(sizes.get(part, 0) for part in more)) < 0:
                    break
                kept |= more
        doomed = sizes.keys() - kept
        scratch = (name for name in os.listdir(snapshot.folder()) if name.endswith(".scratch"))
        for path in (*doomed, *(f"{snapshot.folder()}/{name}" for name in scratch)):
            _remove(path)
        return len(doomed)


def _sizes() -> dict[str, int]:
    top = snapshot.folder()
    sizes = {f"{top}/{n}": size for n in paths.names_in(top) if (size := snapshot.size_of(n))}
    for name in paths.names_in(archive.folder()):
        with suppress(FileNotFoundError):
            if name.endswith(".tar"):
                sizes[f"{archive.folder()}/{name}"] = os.stat(f"{archive.folder()}/{name}").st_size
    return sizes


def _parts(path: str) -> set[str]:
    """What must stay if this snapshot or archive does. Nothing, for one that is not whole."""
    if path.endswith(".tar"):
        return {path}
    try:
        needs = snapshot.read(os.path.basename(path)).needs()
    except FileNotFoundError:
        return set()
    return {f"{snapshot.folder()}/{name}" for name in needs}


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path if path.endswith(".tar") else f"{path}/manifest.json")
    shutil.rmtree(path, ignore_errors=True)
