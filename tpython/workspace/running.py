"""Begin, follow and end one run of a job on its code, whichever way that is frozen."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from tpython.base import files, paths, text
from tpython.base.errors import TpythonError
from tpython.model import Preload, Request, Workspace
from tpython.workspace import in_place, library, snapshot


class Begun(NamedTuple):
    """The frozen files that differ from the project's when a job starts."""

    changed: Sequence[str] = ()
    note: str = ""
    arguments: Mapping[int, str] = {}  # For a job in a copy: those to point at it, by position.


class Run:
    """The library leaves its notes in the folder `notes`, and is at work while that exists."""

    def __init__(self, workspace: Workspace | None, notes: str, job_id: str = "") -> None:
        self.workspace, self.job_id = workspace, job_id
        frozen = workspace.folder if workspace and workspace.in_place else ""
        self.preload = Preload(library.path(), notes, frozen)
        self._told: set[str] = set()

    def begin(self, request: Request, cwd: str, *, late: bool) -> Begun:
        """Get the code ready for a job that is about to start. If `late`, it has waited."""
        workspace, frozen = self.workspace, self.preload.frozen
        needed = (f"{frozen}/{in_place.INDEX}", f"{frozen}/journal")
        if frozen and not all(map(os.path.exists, needed)):
            cause = f"the job's frozen code is missing or damaged: {frozen}."
            raise TpythonError(cause, "Launch it again to run today's code.")
        paths.private(self.preload.notes)
        remake_folder(cwd, workspace)
        if not workspace or not (late or workspace.restored):
            return Begun()
        if not frozen:
            from tpython.workspace.copy_mode import prepare

            return Begun(*prepare.catch_up(workspace, request, cwd))
        stamps = _stamps_of_configs(workspace.snapshot)
        if all(_change_time(path) == changed for path, changed in stamps.items()):
            return Begun()
        changed = library.ask("changed", self.preload, self.job_id)
        if not (changed := [path for path in changed if path in stamps]):
            return Begun()
        names = text.some(map(self._shown, changed))
        return Begun(
            changed, f"changed since the code was frozen: {names}. The job gets the frozen form."
        )

    def new_notes(self) -> list[str]:
        """What the library has noted for the log. Each note is returned once."""
        notes = [note for note in dict.fromkeys(self._read("notes")) if note not in self._told]
        self._told.update(notes)
        return notes

    def damage(self) -> str:
        """Why a process of the job gave up, if one did."""
        return next(iter(self._read("broken")), "")

    def end(self, say: Callable[[str], None]) -> None:
        """Say what is left to say. Whatever outlives the job gets today's files from now on."""
        notes = self.preload.notes
        with suppress(OSError):
            if any(name.startswith(("watch-", "compiled-", "born")) for name in os.listdir(notes)):
                library.ask("finish", self.preload, self.job_id)
            for note in self.new_notes():
                say(note)
        with suppress(OSError):  # Under another name, no process can add to it meanwhile.
            os.rename(notes, ended := f"{notes}.{paths.token()}")
            for name in os.listdir(ended):
                os.unlink(f"{ended}/{name}")
            os.rmdir(ended)

    def _read(self, name: str) -> list[str]:
        fields = os.fsdecode(files.read_if_there(f"{self.preload.notes}/{name}")).split("\0")
        pairs = zip(fields[::2], fields[1:-1:2], strict=False)
        return [f"{self._shown(path)} {words}" for path, words in pairs]

    def _shown(self, path: str) -> str:
        root = self.workspace.root if self.workspace else ""
        return os.path.relpath(path, root) if root and paths.inside(path, root) else path


def remake_folder(cwd: str, workspace: Workspace | None) -> None:
    """Make a job's directory again if it had frozen files and has gone, as after a checkout."""
    if not workspace or os.path.isdir(cwd) or not os.path.isdir(workspace.root):
        return
    with suppress(OSError):
        names = snapshot.read(workspace.snapshot).under_root()
        if any(paths.inside(workspace.path_of(name), cwd) for name in names):
            os.makedirs(cwd, exist_ok=True)


@cache
def _stamps_of_configs(snapshot_name: str) -> dict[str, int | None]:
    """The change time of each frozen file but Python's. None if that proves nothing."""
    taken = snapshot.read(snapshot_name)
    return {
        os.path.join(taken.root, name): entry.changed if entry.trusted else None
        for name, entry in taken.files.items()
        if not name.endswith(".py")
    }


def _change_time(path: str) -> int:
    return about.st_ctime_ns if (about := files.look(path)) else -1
