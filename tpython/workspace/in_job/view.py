"""Decide which form of a file the job gets: the project's or the frozen one.

docs/workspace.md has the rules as a table.
"""

from __future__ import annotations

import marshal
import os
from posix import listdir

from . import system
from .journal import JOB_ID, Journal
from .writers import Writers, form_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from os import stat_result

    # Size, modification time, change time, inode, whether those times prove anything, the copy.
    Entry = tuple[int, int, int, int, bool, str]

FROZEN = "has changed, so the job gets its frozen form."
MODULE_ENDINGS = (".py", ".so")
_BY_PROGRAM = "changed while the job waited for a program of its own, so the job gets the new form."
_BY_JOB = "was written by another job, so the job gets the new form."
_READ_AGAIN = "was edited and is being read again, so the job gets the new form."


class View:
    """One job's view of the project. workspace/hook_folder.py writes the index."""

    def __init__(self, workspace: str, job: str) -> None:
        index = marshal.loads(system.read_file(f"{workspace}/index"))
        self.workspace = workspace
        self.root: str = index["root"]
        self.taken: int = index["taken"]  # When the project last had exactly these files.
        self.files: dict[str, Entry] = index["files"]
        self.folders: dict[str, list[str]] = index["folders"]  # The names in each.
        self.names: set[str] = index["names"]
        self.searched: set[str] = index["searched"]  # Folders whose modules are all known.
        self.left_out: set[str] = index["left_out"]
        self.libraries: list[str] = index["libraries"]
        self.shims: str = index["shims"]
        self.code_endings: set[str] = index["code_endings"]
        self.named_endings: set[str] = index["named_endings"]
        self.parent: str = index["parent"]
        self.after: list[str] = index["after"]
        self.journal, self.writers = Journal(workspace, job), Writers(index["writers"], job)
        self.root_here = system.real_folder(self.root)  # A node may mount it elsewhere.
        self.compared: dict[str, tuple[tuple[int, int, int], bool]] = {}
        self.last_read: dict[str, stat_result | None] = {}  # None if the copy was read.
        self.inodes: dict[int, list[str]] | None = None

    def switch_off(self) -> None:
        for known in (self.files, self.folders, self.names, self.searched):
            known.clear()

    def locate(self, path: str, dir_fd: int | None = None) -> str:
        """The path under which the index would know `path`. Its last part is not followed."""
        if path in self.files or path in self.folders or not path:
            return path
        folder, slash, name = path.rpartition("/")
        if name in ("", ".", ".."):
            return self.locate_folder(path, dir_fd)
        real = self.locate_folder(folder or slash, dir_fd)
        return real and system.join(real, name)

    def locate_folder(self, path: str, dir_fd: int | None = None) -> str:
        real = path if path in self.folders else system.real_folder(path, dir_fd)
        if self.root_here != self.root and f"{real}/".startswith(f"{self.root_here}/"):
            return self.root + real[len(self.root_here) :]
        return real

    def is_code(self, path: str) -> bool:
        return path.rpartition(".")[2].lower() in self.code_endings or ".so." in system.name_of(
            path
        )

    def copy_for(self, path: str, reading: bool = False, relative: bool = False) -> str:
        """The copy that must answer for a located path. Empty if the project's file will do."""
        if path not in self.files:
            return ""
        now = system.look(path)
        frozen = not (self.is_unchanged(path, now) or self.is_let_through(path, now, relative))
        if reading:
            self.last_read[path] = None if frozen else now
            if frozen:
                self.journal.note(path, FROZEN)
        return self.copy_of(path) if frozen else ""

    def copy_of(self, path: str) -> str:
        """Ends the job if the copy is gone."""
        size, *_, copy = self.files[path]
        info = system.look(copy)
        if not info or info.st_size != size:
            self.give_up(f"the frozen copy of {path} is missing or damaged ({copy})")
        return copy

    def give_up(self, cause: str) -> None:
        self.journal.mark("broken", cause)
        system.give_up(f"{cause}, so the job stops.\n  Launch it again to run today's code.")

    def is_unchanged(self, path: str, now: stat_result | None) -> bool:
        size, modified, changed, _, trusted, copy = self.files[path]
        if not now or now.st_size != size or not system.is_file(now):
            return False
        if trusted and now.st_ctime_ns == changed and now.st_mtime_ns == modified:
            return True
        stamp = (now.st_mtime_ns, now.st_ctime_ns, now.st_ino)
        known, same = self.compared.get(path, (None, False))
        if known != stamp:
            settled = system.is_settled(now.st_ctime_ns, system.file_time())
            same = system.read_if_there(path) == system.read_if_there(copy)
            if settled:
                self.compared[path] = (stamp, same)
        return same

    def is_let_through(self, path: str, now: stat_result | None, relative: bool = False) -> bool:
        """Whether the job gets a file although it has changed."""
        if self.is_own(path, now):
            return True
        if self.is_code(path):
            return False
        if self.writers.is_state(path, self.files[path][2], now, self.parent, self.after):
            self.journal.note(path, _BY_JOB)
            return True
        if not relative or path not in self.last_read:
            return False
        if now.st_ctime_ns >= self.journal.started() if now else self.last_read[path]:
            self.journal.note(path, _READ_AGAIN)
            return True
        return False

    def is_own(self, path: str, now: stat_result | None) -> bool:
        """Whether the job's Python or another of its programs has changed the file."""
        if self.journal.owns(path):
            return True
        if now and any(map(self.is_by_program, (now, system.look(path, follow=False) or now))):
            self.adopt(path)
            return True
        return False

    def is_by_program(self, now: stat_result) -> bool:
        """Whether a file changed in one of the windows that activity.py records."""
        folder = self.journal.folder
        times = list(map(int, system.read_if_there(f"{folder}/windows").split()))
        still_open = system.read_if_there(f"{folder}/window")
        if still_open:
            times += [marshal.loads(still_open)[0], 1 << 63]
        return any(
            system.is_between(changed, start, end)
            for start, end in zip(times[::2], times[1::2])
            for changed in (now.st_ctime_ns, now.st_mtime_ns)
        )

    def adopt(self, path: str) -> None:
        """Record that another program of the job has changed a file or a folder."""
        if not self.journal.owns(path):
            self.journal.own(path)
            if path in self.files or path in self.folders:
                self.journal.note(path, _BY_PROGRAM)
        is_config = path in self.files and not self.is_code(path)
        if is_config and not self.writers.explaining(path, system.look(path)):
            ran_python = bool(system.look(f"{self.journal.folder}/python"))
            self.writers.begin(path, self.files[path][2], None, ran_python)
            self.writers.end(path)

    def has_seen(self, path: str, now: stat_result) -> bool:
        """Whether the job could know the form that a file has now, and so may destroy it."""
        if self.is_unchanged(path, now) or form_of(self.last_read.get(path)) == form_of(now):
            return True
        if not self.journal.owns(path):
            return self.is_let_through(path, now)
        if not system.is_file(system.look(path, follow=False)):
            return True
        record = self.writers.read(path)  # Someone may have edited what the job wrote earlier.
        edited = record and not record["pid"] and record["result"] != form_of(now)
        return not edited or self.is_by_program(now)

    def is_gone_folder(self, path: str) -> bool:
        """Whether only the snapshot still has this folder."""
        if path not in self.folders or system.is_folder(system.look(path)):
            return False
        return not self.journal.owns(path)

    def is_added(self, path: str) -> bool:
        """Whether someone else has put a module or a package here since the submission."""
        if path in self.files or path in self.folders or path in self.left_out:
            return False
        if system.parent_of(path) not in self.searched:
            return False
        module = path if path.endswith(MODULE_ENDINGS) else f"{path}/__init__.py"
        now = system.look(module)
        if not system.is_file(now) or self.is_own(module, now):
            return False
        return module == path or not self.is_own(path, system.look(path))

    def listing_changes(self, folder: str) -> tuple[set[str], list[str]]:
        """The names to leave out of a folder's real listing, and the names to add to it."""
        info = system.look(folder)
        if info and system.is_folder(info) and system.is_settled(info.st_ctime_ns, self.taken):
            return set(), []
        try:
            there = set(listdir(folder))
        except OSError:
            there = set()
        frozen, kept = self.folders[folder], f".tpython-{self.journal.job}"
        hidden = {
            name
            for name in there.difference(frozen)
            if name.endswith(kept)
            or f"{kept}." in name
            or (
                (name.endswith(MODULE_ENDINGS) or name.isidentifier())
                and self.is_added(system.join(folder, name))
            )
        }
        missing = ((name, system.join(folder, name)) for name in frozen if name not in there)
        return hidden, [
            n for n, path in missing if self.is_gone_folder(path) or self.copy_for(path)
        ]

    def same_file_as(self, info: stat_result) -> list[str]:
        """The frozen files that have this inode, through whatever links."""
        if self.inodes is None:
            inodes: dict[int, list[str]] = {}
            for path, entry in self.files.items():
                inodes.setdefault(entry[3], []).append(path)
            self.inodes = inodes
        rewritten = self.journal.paths() if info.st_nlink > 1 else []  # These have new inodes.
        candidates = dict.fromkeys([*self.inodes.get(info.st_ino, ()), *rewritten])
        found = ((path, system.look(path)) for path in candidates)
        return [path for path, now in found if path in self.files and now and now[1:3] == info[1:3]]


def view_of(workspace: str) -> View:
    """A printed script has no job's id, and goes by its workspace's name."""
    return View(workspace, os.environ.get(JOB_ID) or system.name_of(workspace))
