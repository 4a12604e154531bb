"""Let a job tell what other jobs have written, such as a shared results.json, from an edit.

preload/journal.c reads and writes the same folders, under TPYTHON_HOME/shared-files:

    followed/KEY     some job has frozen this file, so whoever writes it leaves a marker
    names/BUCKET     some followed file's name has this hash. Most writes end at this test
    writers/KEY/ID   the marker: job ID opened the file at this file's time, in this pid
"""

from __future__ import annotations

import os
import time
from collections.abc import Collection
from contextlib import suppress

from tpython.base import files, paths

_BUCKETS, _LONGEST_KEY = 16384, 200
_DAY = 86400
_KEEP_LAST_WRITER = 365 * _DAY  # A rerun or a resumed experiment still asks for it.


def _folder(name: str) -> str:
    return f"{paths.home()}/shared-files/{name}"


def _key(path: str) -> str:
    return os.fsdecode(os.fsencode(path)[-_LONGEST_KEY:]).replace("/", "%")


def _bucket(path: str) -> str:
    digest = 0xCBF29CE484222325  # FNV-1a, as in preload/system.c.
    for byte in os.fsencode(os.path.basename(path)):
        digest = (digest ^ byte) * 0x100000001B3 & 0xFFFFFFFFFFFFFFFF
    return str((digest >> 8) % _BUCKETS)


def follow(frozen: Collection[str]) -> None:
    """From now on, jobs mark their writes to these files. The caller holds the snapshots' lock."""
    keys = {_key(path): path for path in frozen}
    if not keys:
        return
    for key in keys.keys() - paths.names_in(_folder("followed")):
        files.write(f"{paths.private(_folder('names'))}/{_bucket(keys[key])}")
        files.write(f"{paths.private(_folder('followed'))}/{key}")
    for key in keys.keys() & os.listdir(paths.private(_folder("writers"))):
        for job in paths.names_in(_folder(f"writers/{key}")):
            _renew_if_open(_folder(f"writers/{key}/{job}"), keys[key])


def mark(path: str, job: str, moment: int) -> None:
    """Leave the marker of a write that the library has not seen. `moment` is in nanoseconds."""
    files.write(marker := f"{paths.private(_folder(f'writers/{_key(path)}'))}/{job}")
    os.utime(marker, ns=(moment, moment))


def last_writer(path: str) -> int:
    """The job that last opened the file to write it, or 0 if none is known."""
    folder = _folder(f"writers/{_key(path)}")
    jobs = filter(str.isdigit, paths.names_in(folder))
    return int(max(jobs, key=lambda job: os.path.getmtime(f"{folder}/{job}"), default=0))


def _renew_if_open(marker: str, path: str) -> None:
    """A job that still has the file open may yet write it."""
    with suppress(OSError, ValueError):
        folder = f"/proc/{int(files.read(marker).partition(bytes(1))[0])}/fd"
        opened = (files.look(f"{folder}/{number}") for number in os.listdir(folder))
        if any(os.path.samestat(os.stat(path), about) for about in opened if about):
            os.utime(marker)


def is_due_for_pruning() -> bool:
    last = files.look(_folder("pruned")) or files.look(_folder(""))
    return bool(last and time.time() - last.st_mtime > _DAY)


def prune(frozen: Collection[str], oldest_workspace: float) -> None:
    """Keep what today's workspaces, which have `frozen`, need. No launch may run meanwhile."""
    for name, needed in (("followed", map(_key, frozen)), ("names", map(_bucket, frozen))):
        for entry in set(paths.names_in(_folder(name))).difference(needed):
            os.unlink(_folder(f"{name}/{entry}"))
    for key in paths.names_in(_folder("writers")):
        folder = _folder(f"writers/{key}")
        markers = sorted((f"{folder}/{job}" for job in os.listdir(folder)), key=os.path.getmtime)
        for marker in markers:
            limit = time.time() - _KEEP_LAST_WRITER if marker == markers[-1] else oldest_workspace
            if os.path.getmtime(marker) < min(limit, oldest_workspace):
                os.unlink(marker)
        files.attempt(os.rmdir, folder)
    files.attempt(files.write, _folder("pruned"))
