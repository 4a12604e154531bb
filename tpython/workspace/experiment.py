"""An experiment's folder, as a script's metadata names it."""

from __future__ import annotations

import os
import zlib

from tpython.base import locks, paths
from tpython.base.errors import TpythonError, from_os


def create(folder: str) -> None:
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise from_os(error, f"create the experiment's folder {folder}") from None


def saved_code(folder: str) -> str:
    code = f"{folder}/code"
    if os.path.isdir(code) and os.listdir(code):
        return code
    return f"{code}.tar" if os.path.exists(f"{code}.tar") else ""


def note_commit(folder: str, commit: str) -> str:
    """Write `cur_git_sha.txt` if there is none. Returns a warning if it names another commit."""
    path = f"{folder}/cur_git_sha.txt"
    if commit and not os.path.exists(path):
        with open(path, "w") as file:
            file.write(f"{commit}\n")
    elif commit:
        with open(path, errors="replace") as file:
            first = file.read(100).strip()
        if first and not commit.startswith(first):
            return f"{folder} was started at commit {first[:7]}, but this run is at {commit[:7]}."
    return ""


def lock(folder: str, script: str) -> int:
    """A descriptor that keeps a second run of `script` out of `folder` while it is open."""
    key = os.fsencode(f"{os.path.realpath(folder)}\0{script}")
    fd = locks.open_file(f"{paths.private(paths.home())}/experiments.lock")
    if not locks.take(fd, byte=zlib.crc32(key) << 30 | zlib.adler32(key) >> 2):
        os.close(fd)
        raise TpythonError(
            f"{os.path.basename(script)} is already running in {folder}.",
            "Give this run another folder, or stop the other: see `tpython jobs`.",
        )
    return fd
