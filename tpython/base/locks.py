"""Open-file-description locks: they follow a fork, end with the last holder, and can be tested."""

from __future__ import annotations

import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager

_FLOCK = struct.Struct("hhqqi4x")
# Linux's F_OFD_ commands, which a Python that was built against an old libc does not name.
_GET, _SET, _SET_AND_WAIT = 36, 37, 38


def open_file(path: str) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


def take(fd: int, *, wait: bool = False, shared: bool = False, byte: int = 0) -> bool:
    kind = fcntl.F_RDLCK if shared else fcntl.F_WRLCK
    try:
        command = _SET_AND_WAIT if wait else _SET
        fcntl.fcntl(fd, command, _FLOCK.pack(kind, os.SEEK_SET, byte, 1, 0))
    except (BlockingIOError, PermissionError):
        return False
    return True


def release(fd: int) -> None:
    """Unlock and close. Closing alone would leave the lock to a forked child."""
    fcntl.fcntl(fd, _SET, _FLOCK.pack(fcntl.F_UNLCK, os.SEEK_SET, 0, 0, 0))
    os.close(fd)


def is_held(fd: int, byte: int = 0) -> bool:
    """Whether someone holds the write lock. A read lock, which any reader can take, is not it."""
    reply = fcntl.fcntl(fd, _GET, _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, byte, 1, 0))
    return bool(_FLOCK.unpack(reply)[0] != fcntl.F_UNLCK)


def path_is_held(path: str, byte: int = 0) -> bool:
    try:
        fd = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        return is_held(fd, byte)
    finally:
        os.close(fd)


@contextmanager
def holding(path: str, *, wait: bool = True) -> Iterator[bool]:
    """Hold the write lock of `path`. Yields False if it is taken and `wait` is off."""
    fd = open_file(path)
    try:
        yield take(fd, wait=wait)
    finally:
        release(fd)
