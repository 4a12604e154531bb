"""Small file operations, without pathlib, which is slow to import."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Callable

# On a disk with less free than the floor, tpython takes only a small part of what is left.
_FLOOR, _PART, _LEAST = 10 << 30, 20, 64 << 10


def look(path: str, *, follow: bool = True) -> os.stat_result | None:
    """`os.stat`, or None if that fails."""
    try:
        return os.stat(path, follow_symlinks=follow)
    except OSError:
        return None


def read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def read_if_there(path: str) -> bytes:
    try:
        return read(path)
    except OSError:
        return b""


def write(path: str, data: bytes = b"", how: int = os.O_TRUNC, mode: int = 0o600) -> None:
    """Write a file in place. `how` is O_TRUNC, O_APPEND or O_EXCL."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | how, mode), "wb") as file:
        file.write(data)


def allowance(fd: int) -> int:
    """How large one of tpython's growing files may be, on the disk of this descriptor."""
    try:
        if not stat.S_ISREG(os.fstat(fd).st_mode):  # Such as /dev/null, which takes no room.
            return sys.maxsize
        disk = os.fstatvfs(fd)
    except OSError:
        return sys.maxsize
    free = disk.f_bavail * disk.f_frsize
    return max(_LEAST, free // _PART) if disk.f_blocks and free < _FLOOR else sys.maxsize


def attempt(action: Callable[..., object], *args: object) -> bool:
    """Call `action`, and return False if it raises OSError."""
    try:
        action(*args)
    except OSError:
        return False
    return True
