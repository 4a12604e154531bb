"""What the processes of one job tell each other and tpython, through a folder of the job's."""

from __future__ import annotations

import os
from posix import mkdir

from . import system

JOB_ID = "TPYTHON_JOB_ID"


class Journal:
    """Holds the paths that the job has changed itself, and its notes for the log."""

    def __init__(self, workspace: str, job: str) -> None:
        self.job, self.folder = job, f"{workspace}/job-{job}"
        self.changes: dict[str, int] = {}
        self.read_up_to = 0
        self.noted: set[str] = set()

    def create(self) -> None:
        if system.attempt(mkdir, self.folder, 0o700):
            self.mark("started")

    def mark(self, name: str, text: str = "") -> None:
        system.attempt(system.write_file, f"{self.folder}/{name}", system.encode(text))

    def started(self) -> int:
        info = system.look(f"{self.folder}/started")
        return info.st_mtime_ns if info else 0

    def owns(self, path: str) -> bool:
        """Whether the job has changed this path, or moved or removed a folder above it."""
        self._catch_up()
        while self.changes and path != "/":
            if self.changes.get(path, 0) > 0:
                return True
            path = system.parent_of(path)
        return False

    def paths(self) -> list[str]:
        self._catch_up()
        return list(self.changes)

    def own(self, path: str, count: int = 1) -> None:
        """A count of -1 takes back a change that has failed."""
        if not self._append("changed", f"{'+' if count > 0 else '-'}{path}"):
            self.changes[path] = self.changes.get(path, 0) + count

    def _catch_up(self) -> None:
        path = f"{self.folder}/changed"
        info = system.look(path)
        if info and info.st_size > self.read_up_to:
            start, data = self.read_up_to, system.read_if_there(path)
            end = self.read_up_to = max(start, data.rfind(b"\0") + 1)
            for entry in system.decode(data[start:end]).split("\0")[:-1]:
                count = 1 if entry[:1] == "+" else -1
                self.changes[entry[1:]] = self.changes.get(entry[1:], 0) + count

    def note(self, path: str, words: str) -> None:
        """Leave a line about a file for the log. stderr will not do: a parent may be reading it."""
        entry = f"{path}\0{words}"
        if entry not in self.noted:
            self.noted.add(entry)
            self._append("notes", entry)

    def notes(self) -> list[tuple[str, str]]:
        """Each note's file and words, once."""
        fields = system.decode(system.read_if_there(f"{self.folder}/notes")).split("\0")[:-1]
        return list(dict.fromkeys(zip(fields[::2], fields[1::2])))

    def _append(self, name: str, entry: str) -> bool:
        data = system.encode(f"{entry}\0")
        return system.attempt(system.write_file, f"{self.folder}/{name}", data, os.O_APPEND)
