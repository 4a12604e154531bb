"""Record the windows of time in which only the job's other programs can have changed a file.

The hook does not see what `sed -i` or `protoc` write. So each of the job's Pythons keeps a marker
file that says what it is doing. A window is open while none of them runs, and the last thing that
was started is another program.
"""

from __future__ import annotations

import marshal
import os
from posix import getpid, kill, listdir, rename, uname, unlink
from time import time_ns

from . import system
from .view import View

TYPE_CHECKING = False
if TYPE_CHECKING:
    # The time, each frozen folder's inode, and the frozen files that are missing.
    Survey = tuple[int, dict[str, int], list[str]]

RUNS, WAITS_FOR_PYTHON, WAITS_FOR_PROGRAM, ENDED = "runs", "python", "program", ""
_RAPID = 100_000_000  # Nanoseconds.


class Activity:
    """One process's marker. With a `pid` of 0 it is that of the job's own shell."""

    def __init__(self, view: View, pid: int) -> None:
        self.view, self.pid, self.marker = view, pid, ""
        self.folder, self.host = view.journal.folder, uname().nodename.replace("/", "_")
        self.closed_at = 0

    def enter(self, state: str, since: Survey | None = None) -> None:
        """Say what this process does from now on, or has done `since` an earlier survey."""
        if self.pid in (0, getpid()):  # A fork counts as part of its parent.
            system.attempt(self._enter, state, since)

    def _enter(self, state: str, since: Survey | None) -> None:
        old = self.marker
        self.marker = state and f"{self.folder}/{time_ns()} {state} {self.pid} {self.host}"
        if old and state:
            rename(old, self.marker)
        elif state:
            system.write_file(self.marker, b"")
        elif old:
            unlink(old)
        window = f"{self.folder}/window"
        if state != RUNS and self._only_programs_run():
            if not system.look(window):
                system.replace_file(window, marshal.dumps(since or self.survey(), 4))
            if not self.pid or self._only_programs_run():  # A Python may have started meanwhile.
                return
        self.close_window()

    def _only_programs_run(self) -> bool:
        markers = sorted(name.split(" ", 3) for name in listdir(self.folder) if " " in name)
        states = [state for _, state, pid, host in markers if self._is_alive(int(pid), host)]
        return RUNS not in states and states[-1:] == [WAITS_FOR_PROGRAM]

    def _is_alive(self, pid: int, host: str) -> bool:
        return not pid or host != self.host or system.attempt(kill, pid, 0)

    def _now(self) -> int:
        """Waiting for the files' clock to tick makes a window exact, and takes about 2 ms.

        That is spared a job that starts programs in rapid succession, and a sweep's shells.
        """
        exact = self.pid and time_ns() - self.closed_at > _RAPID
        return system.next_file_time() if exact else 0

    def survey(self) -> Survey:
        """Note what is there now, since a file that goes leaves no time behind."""
        view, inodes, missing = self.view, {}, []
        for folder, names in view.folders.items():
            info = system.look(folder)
            inodes[folder] = info.st_ino if info else 0
            if not info or not system.is_settled(info.st_ctime_ns, view.taken):
                paths = (system.join(folder, name) for name in names)
                missing += [path for path in paths if path in view.files and not system.look(path)]
        return self._now() or system.file_time(), inodes, missing

    def close_window(self) -> None:
        window = f"{self.folder}/window"
        content = system.read_if_there(window)
        if not content:
            return
        start, inodes, missing = marshal.loads(content)
        end = self.closed_at = self._now() or time_ns()
        system.write_file(f"{self.folder}/windows", b"%d %d\n" % (start, end), os.O_APPEND)
        system.attempt(unlink, window)
        view = self.view
        for folder, inode in inodes.items():
            info = system.look(folder)
            if (info.st_ino if info else 0) != inode and not f"{view.root}/".startswith(
                system.join(folder, "")
            ):
                view.adopt(folder)
            elif info and system.is_between(info.st_ctime_ns, start, 1 << 63):
                self._adopt_files(folder, start, set(missing))

    def _adopt_files(self, folder: str, start: int, missing: set[str]) -> None:
        view = self.view
        for name in view.folders.get(folder, ()):
            path = system.join(folder, name)
            if path in view.files:
                now = system.look(path)
                if not now:
                    changed = path not in missing
                else:
                    entry = system.look(path, follow=False) or now  # It may have become a link.
                    newest = max(now.st_ctime_ns, entry.st_ctime_ns)
                    changed = system.is_between(newest, start, 1 << 63) and (
                        now.st_ino != view.files[path][3] or not view.is_unchanged(path, now)
                    )
                if changed:
                    view.adopt(path)

    def forget_earlier_run(self) -> None:
        """Remove the markers and the open window of a run that was cut short and requeued."""
        for name in listdir(self.folder):
            if " " in name or name in ("window", "broken"):
                unlink(f"{self.folder}/{name}")
