"""Which jobs have last written a config file. That tells state from an edit.

Each file has one record for all of the user's jobs. It describes the unbroken run of writes by
jobs that led to the file's present form. A form is known by its change time.
"""

from __future__ import annotations

import marshal
from posix import getpid, listdir

from . import system

TYPE_CHECKING = False
if TYPE_CHECKING:
    from os import stat_result
    from typing import Any

_VERSION = 1
_BRIEF = 2_000_000_000  # Nanoseconds. A write that was begun this recently may have made the form.
_REMEMBERED = 50


class Writers:
    def __init__(self, folder: str, job: str) -> None:
        self.folder, self.job = folder, job

    def _path(self, path: str) -> str:
        return f"{self.folder}/{path.encode('ascii', 'replace').decode().replace('/', '%')[-200:]}"

    def read(self, path: str) -> dict[str, Any] | None:
        try:
            record: dict[str, Any] = marshal.loads(system.read_file(self._path(path)))
            return record if (record["version"], record["path"]) == (_VERSION, path) else None
        except (OSError, EOFError, ValueError, TypeError, KeyError):
            return None

    def explaining(self, path: str, now: stat_result | None) -> dict[str, Any] | None:
        """The record, if a job made the form that the file has now."""
        record = self.read(path)
        if not record or not record["pid"]:
            return record if record and record["result"] == form_of(now) else None
        age = now.st_ctime_ns - record["opened"] if now else 0
        fresh = not now or system.is_between(now.st_ctime_ns, record["opened"], 1 << 63)
        return record if fresh and (age < _BRIEF or _has_open(record["pid"], path)) else None

    def begin(self, path: str, frozen: int, seen: stat_result | None, sure: bool = True) -> None:
        """Record a write by this job, which froze one form and may have `seen` a later one.

        Without `sure`, only the time suggests that the job is the writer.
        """
        now = system.file_time()
        record = self.explaining(path, system.look(path)) or {"since": now}
        origins = [*record.get("origins", ()), frozen, *([seen.st_ctime_ns] if seen else [])]
        jobs = {job: at for job, at in record.get("jobs", {}).items() if job != self.job}
        record.update(
            version=_VERSION,
            path=path,
            origins=list(dict.fromkeys(origins))[-_REMEMBERED:],
            jobs=dict([*jobs.items(), (self.job, now)][-_REMEMBERED:]),
            opened=now,
            pid=getpid(),
            sure=sure,
        )
        self._write(record)

    def end(self, path: str) -> None:
        """Record what this process's write has left. A later writer's record stays as it is."""
        record = self.read(path)
        if record and record["pid"] == getpid():
            record.update(pid=0, result=form_of(system.look(path)))
            self._write(record)

    def _write(self, record: dict[str, Any]) -> None:
        system.attempt(system.replace_file, self._path(record["path"]), marshal.dumps(record, 4))

    def is_state(
        self, path: str, frozen: int, now: stat_result | None, parent: str, after: list[str]
    ) -> bool:
        """Whether jobs led the file from its `frozen` form to the present one.

        What the `parent`, which submitted this job, writes is meant for the next that it submits.
        """
        record = self.explaining(path, now)
        if not record or record["jobs"].get(parent, -1) >= frozen:
            return False
        if not record["sure"] and not any(job in record["jobs"] for job in after):
            return False
        return frozen in record["origins"] or frozen >= record["since"]


def form_of(info: stat_result | None) -> tuple[int, int] | None:
    return (info.st_size, info.st_mtime_ns) if info else None


def _has_open(pid: int, path: str) -> bool:
    folder = f"/proc/{pid}/fd"
    try:
        numbers = listdir(folder)
    except OSError:
        return False
    wanted = system.look(path)
    found = (system.look(f"{folder}/{number}") for number in numbers)
    return any(wanted and info and info[1:3] == wanted[1:3] for info in found)
