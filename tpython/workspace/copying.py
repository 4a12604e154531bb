"""Copy a list of files with rsync, or without it where it is missing or fails."""

from __future__ import annotations

import os
import subprocess
import time
from collections.abc import Callable, Sequence

_RSYNC = ("rsync", "--times", "--perms", "--copy-links", "--inplace", "--whole-file", "--from0")
_FILES_FOR_ONE_RSYNC = 1000


def start(source: str, target: str, files: Sequence[str]) -> Callable[[], None]:
    """The folders must exist. The returned function waits for the copy, and raises OSError."""
    workers = max(1, min(len(files) // _FILES_FOR_ONE_RSYNC, len(os.sched_getaffinity(0)), 4))
    size = -(-len(files) // workers) or 1
    parts = [files[at : at + size] for at in range(0, len(files), size)]
    running = [(part, _rsync(source, target, part)) for part in parts]

    def finish() -> None:
        failed = [part for part, rsync in running if not _succeeds(rsync, source, target, part)]
        # rsync has one exit code for a vanished file and a full disk. A plain copy tells which.
        for part in failed:
            for name in part:
                _plain_copy(f"{source}/{name}", f"{target}/{name}")

    return finish


def command(source: str, target: str) -> list[str]:
    """The rsync that copies the files which are listed on its stdin."""
    return [*_RSYNC, "--no-implied-dirs", "--files-from=-", f"{source}/", f"{target}/"]


def _rsync(source: str, target: str, files: Sequence[str]) -> subprocess.Popen[bytes] | None:
    import tempfile

    with tempfile.TemporaryFile() as listing:
        # rsync takes a line that starts with # or ; for a comment, even with --from0.
        listing.write(os.fsencode("".join(f"./{name}\0" for name in files)))
        listing.seek(0)
        try:
            return subprocess.Popen(
                command(source, target),
                env={name: value for name, value in os.environ.items() if name[:6] != "RSYNC_"},
                stdin=listing,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
        except OSError:
            return None


def _succeeds(
    rsync: subprocess.Popen[bytes] | None, source: str, target: str, files: Sequence[str]
) -> bool:
    """rsync sleeps for 40 ms before it exits, so the files are asked instead."""
    if not rsync:
        return False
    for name in reversed(files):
        while not _has_arrived(f"{source}/{name}", f"{target}/{name}"):
            if rsync.poll() is not None:
                # An alias in the user's ~/.popt can make it succeed without copying.
                return not rsync.returncode and all(os.path.exists(f"{target}/{n}") for n in files)
            time.sleep(0.002)
    return True


def _has_arrived(source: str, target: str) -> bool:
    """rsync sets a file's time and mode after its content."""
    try:
        copy, original = os.stat(target), os.stat(source)
    except OSError:
        return False
    same = (copy.st_size, copy.st_mode) == (original.st_size, original.st_mode)
    return same and copy.st_mtime_ns == original.st_mtime_ns


def _plain_copy(source: str, target: str) -> None:
    import shutil

    if os.path.lexists(target):
        os.unlink(target)
    try:
        shutil.copy2(source, target)
    except (FileNotFoundError, PermissionError):
        if os.access(source, os.R_OK):
            raise
