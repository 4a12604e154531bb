"""Tell what a point has written where `metrics_from` says, from what an earlier run left there."""

from __future__ import annotations

import glob
import os
import re
import subprocess
import zlib
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from tpython.base import files, paths, store, typed_json
from tpython.base.errors import usage
from tpython.jobs.records import Job
from tpython.jobs.submissions import Submission

_IN_A_FOLDER = (
    r"(?i).*tfevents|.*\.(csv|tsv|jsonl|ndjson)$|(?!.*(arg|config|param|vocab|token)).*\.json$"
)
_TAIL, _PATIENCE = 4096, 600
Values = tuple[tuple[str, str], ...]


class FileStamp(NamedTuple):
    size: int
    modified: int
    tail: int  # The checksum of its last bytes.


class FilesAtStart(NamedTuple):
    stamps: dict[str, FileStamp]


def _fill(template: str, name: str, pairs: Values) -> str:
    """The path, with `{name}` and the point's keys. No value acts as a glob."""
    values = dict(pairs) | {"name": name}
    return re.sub(r"\{([^{}\s]+)\}", lambda key: glob.escape(values.get(key[1], key[0])), template)


def refuse_shared(template: str, points: Iterable[tuple[str, Values]]) -> None:
    """Points that read one file would show each other's numbers."""
    readers: dict[str, str] = {}
    for name, values in points:
        if readers.setdefault(path := _fill(template, name, values), name) != name:
            fix = "Put {name} in the path, or each {key} in which the points differ."
            raise usage(f"several points would take their metrics from {path}.", fix)


def find(template: str, job: Job, submission: Submission) -> list[str]:
    """The files that it names, or that lie in its folders. A copy may not have given them back."""
    own = _fill(os.path.expanduser(template), job.point or job.name, job.values)
    pattern = os.path.normpath(os.path.join(glob.escape(submission.context.cwd), own))
    places = glob.glob(pattern, recursive=True)
    if submission.workspace and not submission.workspace.in_place:
        places += glob.glob(glob.escape(submission.workspace.copy_of("")) + pattern, recursive=True)
    inside = (
        f"{folder}/{name}"
        for place in places
        for folder, _, names in os.walk(place)
        for name in names
        if re.match(_IN_A_FOLDER, name)
    )
    return sorted({os.path.realpath(path) for path in (*places, *inside) if os.path.isfile(path)})


def _tail(path: str, size: int) -> int:
    with open(path, "rb") as file:
        return zlib.crc32(os.pread(file.fileno(), min(size, _TAIL), max(0, size - _TAIL)))


def note_start(job: Job, submission: Submission) -> None:
    """Call this before the job starts, and before it starts over."""
    stamps = {}
    for path in find(submission.metrics_from, job, submission):
        with suppress(OSError):
            info = os.stat(path)
            stamps[path] = FileStamp(info.st_size, info.st_mtime_ns, _tail(path, info.st_size))
    data = typed_json.encode(FilesAtStart(stamps))
    files.attempt(store.write, f"{job.folder}/files_at_start.json", data)


def written(job: Job, found: list[str], *, were_noted: bool) -> dict[str, int]:
    """Those that the job has written, the oldest first, each with the size that it appended to.

    Unless they `were_noted` at its start, only their times can tell.
    """
    before: dict[str, FileStamp] | None = None
    with suppress(FileNotFoundError):
        if were_noted:
            before = store.load(FilesAtStart, f"{job.folder}/files_at_start.json").stamps
    changed = []
    for path in found:
        with suppress(OSError):
            info, old = os.stat(path), (before or {}).get(path, FileStamp(0, 0, 0))
            is_older = before is None and info.st_mtime < int(job.started)
            if not is_older and (info.st_size, info.st_mtime_ns) != (old.size, old.modified):
                has_grown = info.st_size > old.size and _tail(path, old.size) == old.tail
                changed.append((info.st_mtime_ns, path, old.size if has_grown else 0))
    return {path: size for _, path, size in sorted(changed)}


def store_metrics(job: Job) -> None:
    """Have the numbers stored, before another run of the point overwrites them.

    A process of its own reads them, so that no file and no library can harm the job's keeper.
    """
    nowhere = subprocess.DEVNULL
    with suppress(OSError, subprocess.TimeoutExpired):
        step = paths.step("metrics", str(job.id))
        subprocess.run(step, stdin=nowhere, stdout=nowhere, stderr=nowhere, timeout=_PATIENCE)
